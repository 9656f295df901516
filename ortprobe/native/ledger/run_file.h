/* A copy of the runs in progress, in a file that outlives a kill of ortprobe and of its temporary folder.
 *
 * It is made only if the ledgers' folder has a link `runs`. The file is a `run_copy` for each of the ledger's runs. */
#pragma once

#include "ledger/storage.h"

/* Copies a record of the ledger's, with the entries of the log that it refers to. */
void run_file_begin(const run_record *record);
/* Copies its first `bytes` again. */
void run_file_update(const run_record *record, size_t bytes);
