/* What happens around every call of a hooked API function, as its rule says. */
#pragma once

#include "linker/stubs.h"
#include "ort/rules.h"

void api_start(void);

/* A stub's data for one function of one runtime. */
word api_data(int function, int runtime);
word api_dispatch(frame *f, const binding *b);

/* The same, for less, where all that a function does is use handles, make handles and return a status. Most do. */
bool api_is_plain(const function_rule *rule);
word api_plain(frame *f, const binding *b);

/* The same, for less, where all that a function does is release its one argument. */
word api_release(word address, word second, word third, const binding *b);

/* For a function that has no rule: notes that it was called. The data is its name. */
word api_dispatch_unknown(frame *f, const binding *b);
