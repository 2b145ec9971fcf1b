// Replaces csrc/portability.h. Forced inlining and unrolling would multiply the time that g++ takes with
// sanitizers.
#pragma once

#define CW_INLINE inline
#define CW_DEVICE inline
#define CW_UNROLL
#define CW_NO_UNROLL
