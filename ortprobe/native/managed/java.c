/* Asks the JVM's tool interface, JVMTI, for the stack. Any thread of a running JVM may do so. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "linker/elf_image.h"
#include "managed/managed.h"

/* A JavaVM, a JNIEnv and a jvmtiEnv each start with a pointer to their functions, whose order is specified. */
typedef void *const *const *interface;
enum { VM_GET_ENV = 6 };
enum {
    JNI_FIND_CLASS = 6,
    JNI_EXCEPTION_CLEAR = 17,
    JNI_DELETE_LOCAL_REF = 23,
    JNI_GET_STATIC_FIELD_ID = 144,
    JNI_GET_STATIC_OBJECT_FIELD = 145,
    JNI_EXCEPTION_CHECK = 228,
};
enum {
    TOOL_DEALLOCATE = 46,
    TOOL_GET_CLASS_SIGNATURE = 47,
    TOOL_GET_SOURCE_FILE_NAME = 49,
    TOOL_GET_METHOD_NAME = 63,
    TOOL_GET_METHOD_DECLARING_CLASS = 64,
    TOOL_GET_LINE_NUMBER_TABLE = 69,
    TOOL_GET_STACK_TRACE = 103,
    TOOL_ADD_CAPABILITIES = 141,
};
enum { JNI_1_2 = 0x10002, JVMTI_1_2 = 0x30010200, CAN_GET_SOURCE_FILE_NAME = 1 << 11, CAN_GET_LINE_NUMBERS = 1 << 12 };

/* Their arguments are all integers and pointers, which are passed alike whether or not a function is variadic. */
#define CALL(result, object, index, ...) ((result(*)(interface, ...))(*(object))[index])(object, ##__VA_ARGS__)
/* Returns 0 for success. */
#define ASK(index, ...) CALL(int, tool, TOOL_##index, __VA_ARGS__)

typedef struct {
    void *method;
    int64_t location;
} java_frame;

typedef struct {
    int64_t start;
    int line;
} line_entry;

static int (*get_created_machines)(interface *, int, int *);
static pthread_once_t once = PTHREAD_ONCE_INIT;
static interface tool;

static interface current_environment(int version) {
    interface machine, environment;
    int count = 0;
    if (get_created_machines(&machine, 1, &count) || !count) return NULL;
    return CALL(int, machine, VM_GET_ENV, &environment, version) ? NULL : environment;
}

/* These two capabilities cost the JVM nothing, and it never refuses them. */
static void open_tool(void) {
    INSIDE_TRACER;
    u32 capabilities[4] = {CAN_GET_SOURCE_FILE_NAME | CAN_GET_LINE_NUMBERS};
    STORE(tool, current_environment(JVMTI_1_2));
    if (tool) ASK(ADD_CAPABILITIES, capabilities);
}

/* 0 for a native method, and for a class that was compiled without lines. */
static int line_of(java_frame frame) {
    line_entry *entries, best = {0};
    int count;
    if (ASK(GET_LINE_NUMBER_TABLE, frame.method, &count, &entries)) return 0;
    for (int i = 0; i < count; i++)
        if (entries[i].start <= frame.location && entries[i].start >= best.start) best = entries[i];
    ASK(DEALLOCATE, entries);
    return best.line;
}

/* In the form that ortprobe/ledger/places.py reads. A class's signature is like "Lcom/example/Server;". */
static void spell(FILE *out, interface jni, java_frame frame) {
    void *class;
    char *signature = NULL, *method = NULL, *file = NULL;
    if (ASK(GET_METHOD_DECLARING_CLASS, frame.method, &class)) return;
    if (!ASK(GET_CLASS_SIGNATURE, class, &signature, NULL) && !ASK(GET_METHOD_NAME, frame.method, &method, NULL, NULL)) {
        const char *name = signature + 1, *slash = strrchr(name, '/');
        fprintf(out, "%d\x1f", line_of(frame));
        for (const char *c = name; c[1]; c++) fputc(*c == '/' ? '.' : *c, out);
        fprintf(out, ".%s\x1f", method);
        if (!ASK(GET_SOURCE_FILE_NAME, class, &file))
            fprintf(out, "%.*s%s", slash ? (int)(slash + 1 - name) : 0, name, file);
        fputc('\x1e', out);
    }
    ASK(DEALLOCATE, signature);
    ASK(DEALLOCATE, method);
    ASK(DEALLOCATE, file);
    CALL(void, jni, JNI_DELETE_LOCAL_REF, class);
}

/* The JDK drops its list of shutdown hooks as it starts them. In one that has no such list, the answer is no. */
static bool is_shutting_down(interface jni) {
    if (CALL(u8, jni, JNI_EXCEPTION_CHECK)) return false;
    void *class = CALL(void *, jni, JNI_FIND_CLASS, "java/lang/ApplicationShutdownHooks");
    void *field =
        class ? CALL(void *, jni, JNI_GET_STATIC_FIELD_ID, class, "hooks", "Ljava/util/IdentityHashMap;") : NULL;
    void *hooks = field ? CALL(void *, jni, JNI_GET_STATIC_OBJECT_FIELD, class, field) : NULL;
    if (!field) CALL(void, jni, JNI_EXCEPTION_CLEAR);
    CALL(void, jni, JNI_DELETE_LOCAL_REF, hooks);
    CALL(void, jni, JNI_DELETE_LOCAL_REF, class);
    return field && !hooks;
}

static COLD managed_place name_stack(const call *c, const void *stack) {
    interface jni = current_environment(JNI_1_2);
    char *text = NULL;
    size_t length;
    FILE *out = open_memstream(&text, &length);
    if (!out) return (managed_place){0};
    for (const java_frame *frame = stack; frame->method; frame++) spell(out, jni, *frame);
    if (fclose(out) || !text) return (managed_place){0};
    /* Another library may be calling from a critical region, where a class cannot be looked up. */
    bool by_binding = strstr(text, "ai.onnxruntime.") == text + strlen("0\x1f");
    bool in_finalizer = strstr(text, "Finalizer.runFinalizer") || strstr(text, "CleanerImpl.run");
    managed_place place = {intern_text(text), in_finalizer, c->releases && by_binding && is_shutting_down(jni)};
    free(text);
    return place;
}

static u32 find_place(const call *c) {
    /* A call from no library may be a foreign-function call, whose thread the JVM takes to be still running Java. But
     * a JNI function that ends with a release jumps there, and so leaves no frame. */
    bool by_jni = module_at(c->from->pc) || (c->releases && LOAD(tool));
    if (!by_jni || !current_environment(JNI_1_2)) return 0;
    pthread_once(&once, open_tool);
    java_frame frames[MANAGED_FRAMES + 1];
    int depth = 0;
    if (!tool || ASK(GET_STACK_TRACE, NULL, 0, MANAGED_FRAMES, frames, &depth) || !depth) return 0;
    u64 hash = c->releases;
    for (int i = 0; i < depth; i++) hash = mix(mix(hash, (word)frames[i].method), (u64)frames[i].location);
    frames[depth].method = NULL;
    return managed_place_of(c, hash, name_stack, frames);
}

void java_notice(const module *m) {
    word function = image_defines(m, "JNI_GetCreatedJavaVMs");
    if (!function || get_created_machines) return;
    *(word *)&get_created_machines = function;
    calls_ask_for_places(find_place);
}
