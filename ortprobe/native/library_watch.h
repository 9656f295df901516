/* Keeps up with the loader: finds runtimes and patches libraries as they come, and forgets those that go. */
#pragma once

#include "base/base.h"

/* `begin` is called once, when the first runtime is found or at libraries_begin_now(), and makes the ledger.
 * Until then the process gets nothing but fork handlers. */
void libraries_start(bool (*begin)(void));
bool libraries_begin_now(void);

/* Cheap when nothing has changed. A library that another thread is still loading is left for later. */
void libraries_update(void);
/* The same after new hooks were added. */
void libraries_patch_again(void);

/* A forked child starts with it unlocked. */
void libraries_lock(void);
void libraries_unlock(void);
