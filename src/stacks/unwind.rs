//! Walks the calling thread's stack by the modules' unwind tables.
//!
//! The system's unwinder interprets those tables anew for every frame, which takes many microseconds for a stack. Here
//! each return address is looked up once, and what is kept for it is three offsets.

use std::ptr::from_ref;

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, Encoding, EndianSlice, Format, NativeEndian, Operation,
    RegisterRule, UnwindContext, UnwindExpression, UnwindSection,
};

use super::interned::{Interned, mix};
use super::modules::Module;
use super::registers::{ADDRESS_MASK, FRAME_POINTER, RETURN_ADDRESS, Registers, STACK_POINTER};
use crate::base::{GIB, MIB};

/// A larger frame is taken for the end of a stack, such as a coroutine's, whose tables do not mark it.
const LARGEST_FRAME: usize = 64 * MIB;

/// A call instruction.
pub struct Site {
    pub module: &'static Module,
    /// The address of the instruction's last byte. The return address may belong to the next line or function.
    pub address: usize,
    /// `None` ends the walk: at the outermost frame, at a signal frame, and in code without tables.
    step: Option<Step>,
}

/// How to get from a frame to its caller's.
#[derive(Clone, Copy)]
struct Step {
    /// These two give the caller's stack pointer.
    base: Base,
    offset: isize,
    /// Where these two are saved, from the caller's stack pointer.
    return_address: isize,
    frame_pointer: Option<isize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Base {
    StackPointer,
    FramePointer,
    /// GCC has aligned the stack anew, as it often does for AVX. The caller's stack pointer and frame pointer are then
    /// both saved at offsets from the frame pointer.
    Realigned,
}

/// Fills `sites` with the calls that led here, innermost first, and returns how many. Hidden modules are left out.
#[inline(never)]
pub fn walk(sites: &mut [Option<&'static Site>]) -> usize {
    static SITES: Interned<Site> = Interned::new();
    let (mut registers, mut last_module, mut count) = (Registers::here(), None::<&Module>, 0);
    while count < sites.len() {
        let address = registers.instruction.wrapping_sub(1);
        last_module = last_module.filter(|module| module.layout.addresses.contains(&address));
        // SAFETY: the address is that of a frame on this stack.
        let Some(module) = last_module.or_else(|| unsafe { Module::around(address) }) else { break };
        last_module = Some(module);
        let site = SITES.get_or_insert(
            mix(from_ref(module).addr() as u64, address as u64),
            |site| site.address == address && std::ptr::eq(site.module, module),
            // SAFETY: the module has a frame on this stack, so it stays loaded.
            || Site { module, address, step: unsafe { Step::at(module, address) } },
        );
        if !module.is_hidden {
            sites[count] = Some(site);
            count += 1;
        }
        // SAFETY: the step is the one for these registers, whose frame is still on the stack.
        let Some(caller) = site.step.and_then(|step| unsafe { step.take(registers) }) else { break };
        registers = caller;
    }
    // This keeps the function's own frame in place while it is read.
    std::hint::black_box(count)
}

impl Step {
    /// # Safety
    /// `module` must stay loaded during the call.
    #[cold]
    #[inline(never)]
    unsafe fn at(module: &Module, address: usize) -> Option<Self> {
        // A loaded module does not say where its tables end. They state their own lengths, which gimli keeps to.
        let table = |start: u64| {
            // SAFETY: the tables are mapped and constant, and nothing past them is read.
            (start != 0).then(|| unsafe { std::slice::from_raw_parts(start as *const u8, 2 * GIB) })
        };
        let index_start = module.layout.unwind_index as u64;
        let bases = BaseAddresses::default().set_eh_frame_hdr(index_start);
        let index = EhFrameHdr::new(table(index_start)?, NativeEndian)
            .parse(&bases, size_of::<usize>() as u8)
            .ok()?;
        let frames_start = index.eh_frame_ptr().direct().ok()?;
        let (mut frames, bases) =
            (EhFrame::new(table(frames_start)?, NativeEndian), bases.set_eh_frame(frames_start));
        if cfg!(target_arch = "aarch64") {
            frames.set_vendor(gimli::Vendor::AArch64);
        }
        let (index, mut context) = (index.table()?, UnwindContext::new());
        let row = index.unwind_info_for_address(
            &frames,
            &bases,
            &mut context,
            address as u64,
            EhFrame::cie_from_offset,
        );
        let row = row.ok()?;
        let (base, offset) = match *row.cfa() {
            CfaRule::RegisterAndOffset { register: STACK_POINTER, offset } => (Base::StackPointer, offset),
            CfaRule::RegisterAndOffset { register: FRAME_POINTER, offset } => (Base::FramePointer, offset),
            CfaRule::RegisterAndOffset { .. } => return None,
            CfaRule::Expression(rule) => match operations_of(rule, &frames)?[..] {
                [
                    Operation::RegisterOffset { register: FRAME_POINTER, offset, .. },
                    Operation::Deref { .. },
                ] => (Base::Realigned, offset),
                _ => return None,
            },
        };
        let RegisterRule::Offset(return_address) = row.register(RETURN_ADDRESS)? else { return None };
        let frame_pointer = match (row.register(FRAME_POINTER), base == Base::Realigned) {
            (None | Some(RegisterRule::SameValue), _) => None,
            (Some(RegisterRule::Offset(offset)), false) => Some(offset as isize),
            (Some(RegisterRule::Expression(rule)), true) => match operations_of(rule, &frames)?[..] {
                [Operation::RegisterOffset { register: FRAME_POINTER, offset, .. }] => Some(offset as isize),
                _ => return None,
            },
            _ => return None,
        };
        Some(Self { base, offset: offset as isize, return_address: return_address as isize, frame_pointer })
    }

    /// # Safety
    /// `registers` must be those of a frame on this stack, at the address that the step was made for.
    #[inline(always)]
    unsafe fn take(self, registers: Registers) -> Option<Registers> {
        let above = |address: usize| {
            (1..=LARGEST_FRAME).contains(&address.wrapping_sub(registers.stack)).then_some(address)
        };
        // SAFETY: the compiler's tables say that the frame has a word there.
        let saved = |base: usize, offset| unsafe {
            (base.wrapping_add_signed(offset) as *const usize).read_unaligned()
        };
        let stack = above(match self.base {
            Base::StackPointer => registers.stack.wrapping_add_signed(self.offset),
            Base::FramePointer => registers.frame.wrapping_add_signed(self.offset),
            Base::Realigned => saved(above(registers.frame)?, self.offset),
        })?;
        let origin = if self.base == Base::Realigned { registers.frame } else { stack };
        let frame = self.frame_pointer.map_or(registers.frame, |offset| saved(origin, offset));
        Some(Registers { instruction: saved(stack, self.return_address) & ADDRESS_MASK, stack, frame })
    }
}

type Table<'a> = EndianSlice<'a, NativeEndian>;

fn operations_of<'a>(
    rule: UnwindExpression<usize>,
    frames: &EhFrame<Table<'a>>,
) -> Option<Vec<Operation<Table<'a>>>> {
    let encoding = Encoding { address_size: size_of::<usize>() as u8, format: Format::Dwarf32, version: 4 };
    let mut operations = rule.get(frames).ok()?.operations(encoding);
    std::iter::from_fn(|| operations.next().transpose()).collect::<Result<_, _>>().ok()
}
