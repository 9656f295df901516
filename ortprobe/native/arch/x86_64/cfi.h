/* Reads from .eh_frame how to step from one frame to its caller's. Takes no lock and allocates nothing. */
#pragma once

#include "base/base.h"

typedef struct {
    bool from_frame_pointer; /* the caller's stack pointer is rbp + distance, else rsp + distance */
    u64 distance;
    u64 saved_frame_pointer; /* how far below the caller's stack pointer its rbp is kept; 0 if unchanged */
} frame_rule;

/* False where there is no caller or no simple rule, as in signal frames and generated code. */
bool cfi_rule(const u8 *eh_frame_hdr, word pc, frame_rule *rule);
