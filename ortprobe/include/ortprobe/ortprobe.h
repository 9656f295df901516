/* Checks that a region of a C or C++ program releases every ONNX Runtime handle that it makes, and misuses none.
 *
 *     ortprobe_region *region = ortprobe_begin();
 *     serve_one_request();
 *     char *message;
 *     if (ortprobe_end(region, &message) == ORTPROBE_FAILED) puts(message);
 *     free(message);
 *
 * There is nothing to link. Run the program under `ortprobe watch`; without that, nothing is checked.
 * A region takes in every thread, and regions may nest and overlap. What a static is given once is no leak. */
#ifndef ORTPROBE_ORTPROBE_H
#define ORTPROBE_ORTPROBE_H

#include <stdio.h>
#include <stdlib.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ortprobe_region ortprobe_region;
typedef enum { ORTPROBE_CLEAN, ORTPROBE_FAILED, ORTPROBE_UNCHECKED } ortprobe_outcome;

/* What follows, down to ortprobe_begin(), is private. The tracer's entry.c fills in this table. */
typedef struct {
    ortprobe_region *(*begin)(void);
    int (*end)(ortprobe_region *, char **);
    void (*ignore_process)(void);
} ortprobe_functions_;

#if defined(__linux__) && defined(__GNUC__)
/* The loader binds the first, except in a program that is not position-independent. That one asks the second. */
extern const ortprobe_functions_ *ortprobe_regions_v1(void) __attribute__((weak, visibility("default")));
static void *ortprobe_dlsym_(void *, const char *) __attribute__((weakref("dlsym")));
/* One for the whole program, however many files include this. */
extern int ortprobe_warned_;
__attribute__((weak, visibility("default"))) int ortprobe_warned_ = 0;

static __inline__ const ortprobe_functions_ *ortprobe_tracer_(void) {
    union {
        const ortprobe_functions_ *(*function)(void);
        void *address;
    } found;
    found.function = ortprobe_regions_v1;
    if (!found.function && ortprobe_dlsym_) found.address = ortprobe_dlsym_(NULL, "ortprobe_regions_v1");
    return found.function ? found.function() : NULL;
}

static __inline__ int ortprobe_first_warning_(void) { return !__sync_lock_test_and_set(&ortprobe_warned_, 1); }
#define ORTPROBE_INLINE_ static __inline__
#else
#define ORTPROBE_INLINE_ static inline
ORTPROBE_INLINE_ const ortprobe_functions_ *ortprobe_tracer_(void) { return NULL; }

ORTPROBE_INLINE_ int ortprobe_first_warning_(void) {
    static int warned;
    return !warned++;
}
#endif

/* Starts a region. Returns NULL if it cannot be checked, and the first time says why on standard error. */
ORTPROBE_INLINE_ ortprobe_region *ortprobe_begin(void) {
    const ortprobe_functions_ *tracer = ortprobe_tracer_();
    ortprobe_region *region = tracer ? tracer->begin() : NULL;
    if (!region && ortprobe_first_warning_())
        fputs(tracer ? "ortprobe: nothing was checked, because the process is not being recorded\n"
                     : "ortprobe: nothing was checked; run this program under `ortprobe watch --`\n",
              stderr);
    return region;
}

/* Ends a region, which may be NULL. `*message` becomes NULL or a text to free(): the findings, or why the region
 * went unchecked. If `message` is NULL, that text goes to standard error. */
ORTPROBE_INLINE_ ortprobe_outcome ortprobe_end(ortprobe_region *region, char **message) {
    char *text = NULL;
    int outcome = region ? ortprobe_tracer_()->end(region, &text) : (int)ORTPROBE_UNCHECKED;
    if (message) {
        *message = text;
    } else if (text) {
        fprintf(stderr, "%s\n", text);
        free(text);
    }
    return (ortprobe_outcome)outcome;
}

#ifdef __cplusplus
}
#endif
#endif
