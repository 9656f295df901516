#include "hooks/vendor_sizes.h"

/* The flags for a sparse array and for one that is mapped later; the runtime and the driver agree on them. */
enum { WITHOUT_MEMORY = 0x40 | 0x80 };
enum { MOST_PADDING = 1 << 16 };

typedef struct {
    u64 width, height, depth;
} extent;

/* A cudaExtent is passed by value: on the stack on x86-64, where it takes no register, and elsewhere by address. */
#if defined(__x86_64__)
enum { EXTENT_REGISTERS = 0 };
static extent extent_at(frame *f, UNUSED int index) { return *(extent *)argument(f, REGISTER_ARGUMENTS); }
#else
enum { EXTENT_REGISTERS = 1 };
static extent extent_at(frame *f, int index) { return *(extent *)*argument(f, index); }
#endif

/* A dimension that an array does not have is given as 0. */
static u64 elements(extent e) { return e.width * (e.height ? e.height : 1) * (e.depth ? e.depth : 1); }

/* The pitch is read from the caller's memory, and only believed if it is the width with some padding. */
static u64 row_bytes(u64 pitch, u64 width) { return pitch - width <= MOST_PADDING ? pitch : width; }

static u64 pitched_2d(frame *f) { return row_bytes(*(u64 *)*argument(f, 1), *argument(f, 2)) * *argument(f, 3); }

static u64 pitched_3d(frame *f) {
    const struct { word address, pitch; } *block = (void *)*argument(f, 0);
    extent e = extent_at(f, 1);
    return row_bytes(block->pitch, e.width) * e.height * e.depth;
}

static u64 runtime_array(frame *f, extent e, int flags_index) {
    enum { SIGNED, UNSIGNED, FLOAT };
    const struct { u32 bits[4], kind; } *channels = (void *)*argument(f, 1);
    if (*argument(f, flags_index) & WITHOUT_MEMORY || channels->kind > FLOAT) return 0;
    return elements(e) * ((channels->bits[0] + channels->bits[1] + channels->bits[2] + channels->bits[3]) / 8);
}

static u64 runtime_2d(frame *f) { return runtime_array(f, (extent){*argument(f, 2), *argument(f, 3), 0}, 4); }
static u64 runtime_3d(frame *f) { return runtime_array(f, extent_at(f, 2), 2 + EXTENT_REGISTERS); }
static u64 runtime_mipmap(frame *f) { return runtime_array(f, extent_at(f, 2), 3 + EXTENT_REGISTERS); }

/* `format` is a CUarray_format. */
static u64 channel_bytes(u32 format) {
    static const u8 bytes[] = {
        [0x01] = 1, [0x02] = 2, [0x03] = 4, /* unsigned */
        [0x08] = 1, [0x09] = 2, [0x0a] = 4, /* signed */
        [0x10] = 2, [0x20] = 4,             /* half and float */
    };
    return format < LENGTH(bytes) ? bytes[format] : 0;
}

static u64 driver_2d(frame *f) {
    const struct {
        u64 width, height;
        u32 format, channels;
    } *array = (void *)*argument(f, 1);
    return elements((extent){array->width, array->height, 0}) * channel_bytes(array->format) * array->channels;
}

static u64 driver_3d(frame *f) {
    const struct {
        extent size;
        u32 format, channels, flags;
    } *array = (void *)*argument(f, 1);
    return array->flags & WITHOUT_MEMORY ? 0 : elements(array->size) * channel_bytes(array->format) * array->channels;
}

size_formula vendor_size_formula(int number) {
    static const size_formula formulas[] = {pitched_2d,     pitched_3d, runtime_2d, runtime_3d,
                                            runtime_mipmap, driver_2d,  driver_3d};
    return number > 0 && number <= (int)LENGTH(formulas) ? formulas[number - 1] : NULL;
}
