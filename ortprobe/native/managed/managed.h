/* Callers in Java, C# and Ruby: their lines, whether a finalizer is calling, and when their shutdown begins.
 *
 * The program needs no flag for this. Each runtime is asked through the functions that it exports to its hosts. */
#pragma once

#include "calls/call_context.h"
#include "linker/modules.h"

/* For each new library, under libraries_lock(). It does nothing unless that is one of these runtimes. */
void managed_notice(const module *m);

/* The JVM deletes the libraries that it has unpacked, and `go test` its program. In those two, this waits until the
 * watcher has opened the files, which it needs to name addresses. */
void managed_keep_code(void);

void java_notice(const module *m);
void dotnet_notice(const module *m);
void ruby_notice(const module *m);

/* Enough for a binding's frames, a library on top of it, and then the user's. */
enum { MANAGED_FRAMES = 20 };

typedef struct {
    u32 text;
    bool in_finalizer;
    bool in_shutdown; /* this is not remembered, as it is news only once */
} managed_place;

/* The text for the stack of `c`, which has this hash. Naming frames takes far longer than finding them, so `name` is
 * called only for a new stack. */
u32 managed_place_of(const call *c, u64 hash, managed_place (*name)(const call *, const void *stack), const void *stack);
