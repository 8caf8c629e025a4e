#include "textflag.h"

// On x86 every load acquires and every store releases.

TEXT ·loadAcquire16(SB), NOSPLIT, $0-10
	MOVQ p+0(FP), AX
	MOVWLZX (AX), AX
	MOVW AX, ret+8(FP)
	RET

TEXT ·storeRelease16(SB), NOSPLIT, $0-10
	MOVQ p+0(FP), AX
	MOVWLZX v+8(FP), BX
	MOVW BX, (AX)
	RET

// A locked instruction orders ordinary memory as MFENCE does, and costs less.
TEXT ·fence(SB), NOSPLIT, $0-0
	LOCK
	ADDL $0, (SP)
	RET
