/* The table hook: finds each ORT among the loaded libraries and patches its tables in place. */
#pragma once

#include "linker/modules.h"

/* Changes nothing. Gives the module its role if it holds an ORT. */
bool runtimes_recognise(module *m);

/* Hooks a module that was recognised, or notes in the ledger why it cannot. Ignores other modules. */
void runtimes_attach(module *m);
