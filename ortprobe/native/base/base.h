/* Small things that every file of the tracer uses. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef uintptr_t word;
typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
/* On a definition that other files call: link-time optimisation copies it into them. */
#define INLINE_AT_LINK inline __attribute__((always_inline))
#define COLD __attribute__((cold, noinline))
#define UNUSED __attribute__((unused))
/* Runs when the variable's scope ends, also when a C++ exception passes through. */
#define ON_LEAVING(function) __attribute__((cleanup(function)))
#define LIKELY(x) __builtin_expect(!!(x), 1)
#define UNLIKELY(x) __builtin_expect(!!(x), 0)
/* Keeps gcc from working an element's address out again for each of its members. */
#define ADDRESS_ONCE(pointer) __asm__("" : "+r"(pointer))
#define LENGTH(array) (sizeof(array) / sizeof *(array))

/* For a word that is read without a lock and means something by itself. */
#define LOAD(x) __atomic_load_n(&(x), __ATOMIC_RELAXED)
#define STORE(x, value) __atomic_store_n(&(x), (value), __ATOMIC_RELAXED)
#define ADD(x, value) __atomic_add_fetch(&(x), (value), __ATOMIC_RELAXED)
/* For a word that announces other memory as ready. */
#define OBSERVE(x) __atomic_load_n(&(x), __ATOMIC_ACQUIRE)
#define PUBLISH(x, value) __atomic_store_n(&(x), (value), __ATOMIC_RELEASE)

INLINE u64 mix(u64 hash, u64 value) {
    unsigned __int128 product = (unsigned __int128)(hash ^ value) * 0x9e3779b97f4a7c15u;
    return (u64)product ^ (u64)(product >> 64);
}
