/* What the files of this folder share: the settings, and what goes with every run and session in any language. */
#pragma once

#include "apply/apply.h"

/* As in ortprobe/ledger/applying.py. */
enum { MAX_SETTINGS = 16 };
enum { ON_SESSION = 's', ON_RUN = 'r', SHARED_ARENA = 'a', TRIM = 't', MEASURE = 'm' };

/* The function in `slot` takes options, and then `key` and `value` if there is a key, or else `number`. */
typedef struct {
    char action;
    int since, slot;
    word number;
    const char *key, *value;
} setting;

extern setting plan[MAX_SETTINGS + 1];
#define FOR_EACH_SETTING(s) for (const setting *s = plan; s->action; s++)

/* The script for Python, and the hook that runs it as the package is being imported. */
extern char plan_script[];
word plan_on_python_module(frame *f, const binding *b);

/* Counts a session or a run as changed or as skipped. */
void plan_count(const setting *s, bool changed);

/* Returns whether the setting was made on these options. */
bool plan_set(const setting *s, int runtime, word options);

/* The second takes what the first returned. */
u64 plan_before_run(void);
void plan_after_run(u64 began);

void plan_after_load(void);
void plan_trim(void);
