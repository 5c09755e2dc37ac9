// The one unit that hatch_build.py compiles.
#include "decode_attention.h"
#include "layer.h"
#include "product.h"
#include "rows.h"
#include "tree_attention.h"
