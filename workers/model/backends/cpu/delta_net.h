/* What `delta_net.c` offers to `layers.c`. `delta_net.py` has the same structures, and describes them. */

#pragma once

typedef struct DeltaNet DeltaNet;
typedef struct StateBatch StateBatch;

/* y = residual + net(x), in float32, and advances each chunk's state. x is the input of a linear layer.
 * `residual` may be null, and may be y. Returns 1 if memory ran out. */
int delta_net(const DeltaNet *net, const StateBatch *batch, const float *x, float *y, const float *residual);
