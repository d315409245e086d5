#pragma once
#ifndef SEG_A
#define SEG_A 4096
#endif
#ifndef SPLIT_PCT
#define SPLIT_PCT 50
#endif
#ifndef STAGES_BIG
#define STAGES_BIG 2
#endif
#ifndef STAGES_SMALL
#define STAGES_SMALL 3
#endif
#ifndef BLOCKS_BIG
#define BLOCKS_BIG 3
#endif
#ifndef BLOCKS_SMALL
#define BLOCKS_SMALL 3
#endif
#ifndef PREFETCH_BLOCKS
#define PREFETCH_BLOCKS 128
#endif
#ifndef MERGE_FLIGHT
#define MERGE_FLIGHT 16
#endif
#ifndef SEES
#define SEES 0
#endif
#ifndef RESCALE
#define RESCALE 2
#endif
