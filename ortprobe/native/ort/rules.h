/* What each API function does with its arguments. The tables are generated from cdefs/ at build time. */
#pragma once

#include "base/base.h"
#include "rule_numbers.h"

enum {
    /* Before the call. */
    STEP_USE,
    STEP_USE_SUBJECT, /* `other` is 1 if the call may change it */
    STEP_USE_ARRAY,
    STEP_RELEASE,
    STEP_HOOK_ALLOCATOR,
    STEP_HOOK_OPERATOR,
    STEP_REMEMBER_ARRAY,
    STEP_CHECK_OPTIONS,
    STEP_DEFER_OUTPUTS, /* the callback and its user data are the next two arguments */
    STEP_RUN,
    /* After it, whatever it returned. */
    STEP_GIVE_NULLED,
    STEP_UNMODELLED,
    STEP_BORROW_RESULT,
    /* After it succeeded. */
    STEP_OWN,
    STEP_OWN_BLOCK, /* `other` is the size */
    STEP_OWN_ELEMENTS,
    STEP_OWN_FILLED,
    STEP_OWN_DEFERRED,
    STEP_COUNT,
    STEP_BORROW, /* `other` is 1 if it is static */
    STEP_BORROW_ARRAY,
    STEP_GIVE,
    STEP_GIVE_ARRAY,
    STEP_LINK,     /* `other` is the dependent */
    STEP_LINK_OUT, /* the same, behind an out-parameter */
    STEP_INHERIT,
    STEP_SET_TRAIT, /* `other` is the trait */
    STEP_CLEAR_TRAIT,
    STEP_DEFER_BLOCK,
    STEP_HOOK_NEW_ALLOCATOR,
    STEP_RAN,          /* `other` is 1 if the inputs are arguments */
    STEP_MADE_SESSION, /* `other` is the model's path, or 0 */
};

enum { NO_ARGUMENT = 255 };
enum { COUNT_IS_INT = 1, COUNT_IS_BEHIND = 2 };

/* For an array, `other` is the argument that counts it. */
typedef struct {
    u8 action, argument, type, other, count_form;
} step;

typedef struct {
    const char *name;
    const step *steps;
    u16 slot;
    u8 table, argument_count;
    u8 before, always, total; /* where each group of steps ends */
    bool returns_status, shares, releases;
} function_rule;

typedef struct {
    const char *name;
    int getter;        /* the slot of the main table that returns it, or -1 */
    const u16 *length; /* by API version */
} table_rule;

enum { ORDER_FINE, ORDER_HARMLESS, ORDER_FAILS };

typedef struct {
    u8 dependent, needed, on_use, on_release;
} lifetime;

extern const function_rule function_rules[FUNCTION_COUNT];
extern const table_rule table_rules[TABLE_COUNT];
extern const char *const type_names[TYPE_COUNT][2];
extern const lifetime lifetimes[];
