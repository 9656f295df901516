/* Keeps up with the loader: finds runtimes and patches libraries as they come, and forgets those that go. */
#pragma once

#include "base.h"

/* `begin` is called once, when the first runtime is found or at scan_begin_now(), and makes the ledger.
 * Until then the process gets nothing but fork handlers. */
void scan_start(bool (*begin)(void));
bool scan_begin_now(void);

/* Cheap when nothing has changed. A library that another thread is still loading is left for later. */
void scan_libraries(void);
/* The same after new hooks were added. */
void scan_again(void);

/* A forked child starts with it unlocked. */
void scan_lock(void);
void scan_unlock(void);
