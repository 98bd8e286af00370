//! The part of unwinding that depends on the processor.

use std::arch::asm;

use gimli::Register;

#[derive(Clone, Copy)]
pub struct Registers {
    pub instruction: usize,
    pub stack: usize,
    pub frame: usize,
}

#[cfg(target_arch = "x86_64")]
mod numbers {
    use gimli::{Register, X86_64};

    pub const ALL: [Register; 3] = [X86_64::RSP, X86_64::RBP, X86_64::RA];
    pub const ADDRESS_MASK: usize = usize::MAX;
}

#[cfg(target_arch = "aarch64")]
mod numbers {
    use gimli::{AArch64, Register};

    pub const ALL: [Register; 3] = [AArch64::SP, AArch64::X29, AArch64::X30];
    /// Pointer authentication signs a return address in the bits above these.
    pub const ADDRESS_MASK: usize = (1 << 48) - 1;
}

pub use numbers::ADDRESS_MASK;
pub const STACK_POINTER: Register = numbers::ALL[0];
pub const FRAME_POINTER: Register = numbers::ALL[1];
pub const RETURN_ADDRESS: Register = numbers::ALL[2];

impl Registers {
    /// Returns the registers of the function that this is inlined into.
    #[inline(always)]
    pub fn here() -> Self {
        let (instruction, stack, frame);
        // SAFETY: the instructions only copy registers. The outputs are named, so none is the frame pointer.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("lea rax, [rip]", "mov rcx, rsp", "mov rdx, rbp",
                out("rax") instruction, out("rcx") stack, out("rdx") frame);
            #[cfg(target_arch = "aarch64")]
            asm!("mov x1, sp", "mov x2, x29", "adr x0, .",
                out("x0") instruction, out("x1") stack, out("x2") frame);
        }
        Self { instruction, stack, frame }
    }
}

/// Returns the address of `_dl_find_object`, or zero before glibc 2.35. It is a weak reference, which Rust cannot
/// declare, because `dlsym` would wait for the loader's lock.
#[inline(always)]
pub fn address_of_dl_find_object() -> usize {
    let address;
    // SAFETY: the instructions read one entry of this module's offset table.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(".weak _dl_find_object", "mov {0}, qword ptr [rip + _dl_find_object@GOTPCREL]",
            out(reg) address, options(nostack, pure, readonly));
        #[cfg(target_arch = "aarch64")]
        asm!(".weak _dl_find_object", "adrp {0}, :got:_dl_find_object", "ldr {0}, [{0}, :got_lo12:_dl_find_object]",
            out(reg) address, options(nostack, pure, readonly));
    }
    address
}
