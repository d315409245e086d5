#pragma once
#ifndef SEG_B
#define SEG_B 16384
#endif
#ifndef STAGES_BIG
#define STAGES_BIG 2
#endif
#ifndef STAGES_SMALL
#define STAGES_SMALL 2
#endif
#ifndef BLOCKS_BIG
#define BLOCKS_BIG 3
#endif
#ifndef BLOCKS_SMALL
#define BLOCKS_SMALL 4
#endif
#ifndef PREFETCH_BLOCKS
#define PREFETCH_BLOCKS 128
#endif
#ifndef PREFETCH_LANES
#define PREFETCH_LANES 8
#endif
#ifndef MERGE_FLIGHT
#define MERGE_FLIGHT 16
#endif
#ifndef SPREAD
#define SPREAD 1
#endif
#ifndef NOWRITE
#define NOWRITE 0
#endif
