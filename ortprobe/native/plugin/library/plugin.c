/* libortprobe_plugin.so: what callbacks written in Python need from a real library. It is no part of the tracer.
 * ortprobe/api/allocator.py declares the same names. */
#include <stdlib.h>

typedef void *(*create_factories)(void *name, void *api, void *logger, void *factories, size_t room, void *count);
typedef void *(*release_factory)(void *factory);

/* ORT loads a provider plug-in only from a file. Python sets these two before it registers this one. */
create_factories ortprobe_plugin_create;
release_factory ortprobe_plugin_release;

void *CreateEpFactories(void *name, void *api, void *logger, void *factories, size_t room, void *count) {
    return ortprobe_plugin_create(name, api, logger, factories, room, count);
}

void *ReleaseEpFactory(void *factory) { return ortprobe_plugin_release(factory); }

/* The tracer follows a plug-in's heap and not Python's, so a Python allocator takes its blocks here. */
void *ortprobe_plugin_allocate(size_t size) {
    enum { ALIGNMENT = 256 }; /* ORT's own is 64 or 256, by build */
    void *block;
    return posix_memalign(&block, ALIGNMENT, size ? size : 1) ? NULL : block;
}

void ortprobe_plugin_free(void *block) {
    free(block);
    __asm__ volatile("" ::: "memory"); /* no tail call: the tracer tells who frees by the return address */
}
