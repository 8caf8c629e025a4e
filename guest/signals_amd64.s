#include "textflag.h"

TEXT empty<>(SB), NOSPLIT|NOFRAME, $0
	RET

// func emptyHandler() uintptr
TEXT ·emptyHandler(SB), NOSPLIT, $0-8
	LEAQ empty<>(SB), AX
	MOVQ AX, ret+0(FP)
	RET
