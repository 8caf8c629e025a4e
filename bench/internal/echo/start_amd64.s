#include "textflag.h"

// The kernel puts the arguments end to end, so turning each NUL into a space
// makes the line.
TEXT ·start(SB), NOSPLIT|NOFRAME, $0-0
	MOVQ 0(SP), CX  // argc
	MOVQ 8(SP), DX  // the cursor, at argv[0]
	MOVQ 16(SP), SI // the line, at argv[1]

next:
	INCQ DX
	CMPB -1(DX), $0
	JNE  next
	MOVB $' ', -1(DX)
	DECQ CX
	JNZ  next

	MOVB  $'\n', -1(DX)
	TESTQ SI, SI
	JNZ   write
	LEAQ  -1(DX), SI

write:
	SUBQ SI, DX
	MOVL $1, DI
	MOVL $1, AX // write
	SYSCALL
	XORL DI, DI
	MOVL $231, AX // exit_group
	SYSCALL
	RET
