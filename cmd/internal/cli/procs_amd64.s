#include "textflag.h"

DATA variable<>+0(SB)/15, $"GOMAXPROCS=004\x00"
GLOBL variable<>(SB), RODATA, $15

// The stack holds argc, the arguments, a null, the variables, a null and the auxiliary
// vector. All before the second null moves down a word, which makes room for one more.
TEXT ·start(SB), NOSPLIT|NOFRAME, $0-0
	MOVQ SP, DI
	MOVQ (DI), AX
	LEAQ 16(DI)(AX*8), SI // the first variable
	LEAQ -8(DI), SP

next:
	MOVQ (DI), AX
	CMPQ DI, SI
	JLO  move
	TESTQ AX, AX
	JEQ  add

move:
	MOVQ AX, -8(DI)
	ADDQ $8, DI
	JMP  next

add:
	LEAQ variable<>(SB), AX
	MOVQ AX, -8(DI)
	JMP  _rt0_amd64_linux(SB)
