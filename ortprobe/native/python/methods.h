/* Names the calls of the official Python package, which reach ORT without going through its table. */
#pragma once

#include "base/base.h"

/* Follows the methods that the package defines from now on. */
void python_start(void);

/* Follows one that exists already, given its PyMethodDef. */
void python_hook_method(word definition);
