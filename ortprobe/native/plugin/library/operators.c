/* An operator library with no operators, for the sweep's probes of registering one. */

#include <stdint.h>

typedef void *(*create_status)(int code, const char *message);
typedef struct {
    const create_status *(*get_api)(uint32_t version); /* CreateStatus is the table's first function */
} api_base;

/* While it is not zero, registering fails with this OrtErrorCode. */
int ortprobe_operators_error;

void *RegisterCustomOps(void *options, const api_base *base) {
    (void)options;
    return ortprobe_operators_error ? base->get_api(1)[0](ortprobe_operators_error, "on purpose") : 0;
}
