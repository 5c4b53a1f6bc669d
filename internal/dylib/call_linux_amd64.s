#include "textflag.h"
#include "go_asm.h"

GLOBL ·trampoline(SB), NOPTR|RODATA, $8
DATA ·trampoline(SB)/8, $callFrame<>(SB)

// callFrame has the System V convention, with a *frame in DI. Its result is the callee's, in AX.
// Three pushes after the return address leave the stack aligned to 16 bytes.
TEXT callFrame<>(SB), NOSPLIT|NOFRAME, $0
	PUSHQ BP
	MOVQ  SP, BP
	MOVQ  DI, R11
	PUSHQ (frame_args+56)(R11)
	PUSHQ (frame_args+48)(R11)
	MOVQ  (frame_args+40)(R11), R9
	MOVQ  (frame_args+32)(R11), R8
	MOVQ  (frame_args+24)(R11), CX
	MOVQ  (frame_args+16)(R11), DX
	MOVQ  (frame_args+8)(R11), SI
	MOVQ  (frame_args+0)(R11), DI
	MOVQ  frame_fn(R11), R11
	XORL  AX, AX
	CALL  R11
	POPQ  CX
	POPQ  CX
	POPQ  BP
	RET
