/* Tells the handles that a program makes once, and keeps in a static, from those that a region leaks. */
#pragma once

#include "base/base.h"

/* Starts following the initialisers of statics, in the libraries that are loaded now. */
void statics_follow(void);

/* Whether a static was being initialised in this epoch. */
bool statics_made_in(u32 epoch);

/* How many references to counted handles, such as the environment, are live and were taken by no initialiser. */
int64_t statics_other_references(void);

/* Whether a global variable of the program's holds this address, as after `if (!env) CreateEnv(..., &env)`. */
bool statics_hold(word address);
