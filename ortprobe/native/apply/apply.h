/* `--apply`: changes the memory settings of an unmodified program, and times its runs for `tune`.
 *
 * ortprobe/ledger/applying.py writes the plan. A call that would have succeeded still does: what ORT refuses with a
 * setting is done again without it. The hooks stand behind the tracer's own, which see only the program's calls. */
#pragma once

#include "linker/stubs.h"
#include "ort/rules.h"

/* Reads the plan in the ledger's folder, if there is one. */
void apply_start(void);

/* Whether this is a run of `tune`, which needs no ledger of the heap. */
bool apply_is_measuring(void);

/* Whether the plan needs apply_call() around this function of the C API. Its stub's data is that of api_data(). */
bool apply_concerns(const function_rule *rule);
word apply_call(frame *f, const binding *b);

/* The Python package does not use the C API, so a script does the same there. Its frames have this file name, by
 * which python/stack.c leaves them out as it does the package's own wrappers. */
#define APPLY_SCRIPT "<ortprobe --apply, around /onnxruntime/capi/>"
