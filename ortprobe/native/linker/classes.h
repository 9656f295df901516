/* A library's C++ classes, found by their type information, which survives stripping. */
#pragma once

#include "linker/modules.h"

/* The library's data that is read-only after relocation, where vtables and type information lie. */
typedef struct {
    word *start, *end;
} span;

span class_data(const module *m);

/* Whether the type information has this mangled name. */
bool is_named(const word *type, const char *name);
/* Whether objects of the class begin with a `base`, and so have its slots in their first vtable. */
bool begins_with(span data, word type, word base, int depth);
/* A class's first vtable is a zero, the type information, then the slots. */
bool may_be_vtable(span data, const word *at);
/* The first virtual function's slot in the class with this mangled name, or NULL. */
word *class_vtable(span data, const char *name);
