/* A server with a finding of each evidence, which stops itself. The stored reports name it: do not edit. */
#include <signal.h>
#include <stdlib.h>

#include "ort_api.h"

int gadget_alloc(void** out, size_t bytes);
void gadget_free(void* start, size_t bytes);

static const OrtApi* api;
static OrtRunOptions* kept[300];
static OrtSessionOptions* reloaded[7];
static OrtEnv* env;
static void* gadget;

static void check(OrtStatus* status) {
    if (status) abort();
}

static void lose(void) {
    OrtMemoryInfo* info;
    check(api->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &info));
}

static void keep(int request) { check(api->CreateRunOptions(&kept[request])); }

static void reload(int number) { check(api->CreateSessionOptions(&reloaded[number])); }

static void free_only_half(void) {
    void* first;
    gadget_alloc(&first, 16);
    gadget_alloc(&gadget, 16);
    gadget_free(first, 16);
}

int main(void) {
    api = OrtGetApiBase()->GetApi(14);
    check(api->CreateEnv(ORT_LOGGING_LEVEL_FATAL, "server", &env));
    for (int request = 0; request < 300; request++) {
        lose();
        keep(request);
        if (request % 45 == 0) reload(request / 45);
        free_only_half();
    }
    raise(SIGTERM);
}
