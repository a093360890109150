//! Seccomp filters, as classic BPF.

/// One instruction: `struct sock_filter`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Instruction {
    code: u16,
    skip_if_true: u8,
    skip_if_false: u8,
    operand: u32,
}

pub(super) const ALLOW: u32 = libc::SECCOMP_RET_ALLOW;
pub(super) const NOTIFY: u32 = libc::SECCOMP_RET_USER_NOTIF;
pub(super) const TRACE: u32 = libc::SECCOMP_RET_TRACE;

/// Returns the action that skips a call and fails it with `errno`. With 0, the call seems to have succeeded.
pub(super) const fn fail(errno: i32) -> u32 {
    libc::SECCOMP_RET_ERRNO | errno as u32
}

const LOAD: u16 = 0x20;
const IS_EQUAL: u16 = 0x15;
const HAS_BITS: u16 = 0x45;
const RETURN: u16 = 0x06;

/// The offsets of the fields of `struct seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const ARGUMENTS: u32 = 16;

const X86_64: u32 = 0xc000_003e;
/// The bit in the number of a call of the x32 ABI.
const X32: u32 = 1 << 30;

/// A test of the low half of a system call's argument, which is named by its position.
#[derive(Clone, Copy)]
pub(super) enum When {
    Always,
    IsZero(u32),
    HasBits(u32, u32),
}

/// The number of a system call, when the rule applies to it, and the action then.
pub(super) type Rule = (u32, When, u32);

/// Returns a filter that applies the first of these `rules` that fits a call, or else the `usual` action. Calls of other
/// ABIs fail, since they have other numbers.
pub(super) fn compile(rules: &[Rule], usual: u32) -> Vec<Instruction> {
    let jump = |code, operand, skip_if_true, skip_if_false| Instruction {
        code,
        skip_if_true,
        skip_if_false,
        operand,
    };
    let plain = |code, operand| jump(code, operand, 0, 0);
    let mut all = vec![
        plain(LOAD, ARCHITECTURE),
        jump(IS_EQUAL, X86_64, 0, 2),
        plain(LOAD, NUMBER),
        jump(HAS_BITS, X32, 0, 1),
        plain(RETURN, fail(libc::ENOSYS)),
    ];
    for &(number, when, action) in rules {
        let test = match when {
            When::Always => vec![],
            When::IsZero(at) => vec![plain(LOAD, ARGUMENTS + 8 * at), jump(IS_EQUAL, 0, 0, 1)],
            When::HasBits(at, bits) => {
                vec![plain(LOAD, ARGUMENTS + 8 * at), jump(HAS_BITS, bits, 0, 1)]
            }
        };
        all.extend([plain(LOAD, NUMBER), jump(IS_EQUAL, number, 0, test.len() as u8 + 1)]);
        all.extend(test);
        all.push(plain(RETURN, action));
    }
    all.push(plain(RETURN, usual));
    all
}
