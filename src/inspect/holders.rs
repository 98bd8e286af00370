//! Sums the live blocks by tag, label, stream or call stack, to show who holds the memory.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use super::{stream_text, tag_text};
use crate::base::fallible::try_collect;
use crate::base::{Address, Bytes, Result, Stream};
use crate::stacks::{CallStack, Capture, is_library_frame};

/// Longer labels are cut short, so that a message stays readable.
const LONGEST_LABEL_SHOWN: usize = 80;
/// A message shows this many frames of a call stack. The innermost few are shown even if they are a library's.
const FRAMES_SHOWN: usize = 6;
const INNERMOST_SHOWN: usize = 2;

#[derive(Clone)]
pub struct LiveBlock {
    pub start: Address,
    /// The size that was requested, before rounding.
    pub size: usize,
    pub stream: Stream,
    pub tag: Option<u64>,
    pub label: Option<Arc<str>>,
    pub call_stack: Option<&'static Capture>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grouping {
    Tag,
    Label,
    Stream,
    CallStack,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Owner {
    Tag(Option<u64>),
    Label(Option<Arc<str>>),
    Stream(usize),
    CallStack(Option<&'static CallStack>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder {
    pub owner: Owner,
    pub bytes: usize,
    pub blocks: usize,
}

impl Grouping {
    pub const ALL: [Self; 4] = [Self::Tag, Self::Label, Self::Stream, Self::CallStack];

    pub fn name(self) -> &'static str {
        match self {
            Self::Tag => "tag",
            Self::Label => "label",
            Self::Stream => "stream",
            Self::CallStack => "call stack",
        }
    }

    /// Returns the totals of each group of `blocks`, largest first.
    pub fn holders(self, blocks: &[LiveBlock]) -> Result<Vec<Holder>> {
        let mut sums = HashMap::<Owner, (usize, usize)>::new();
        for block in blocks {
            let owner = match self {
                Self::Tag => Owner::Tag(block.tag),
                Self::Label => Owner::Label(block.label.clone()),
                Self::Stream => Owner::Stream(if block.stream.is_legacy() { 0 } else { block.stream.0 }),
                Self::CallStack => Owner::CallStack(block.call_stack.and_then(Capture::named)),
            };
            sums.try_reserve(1)?;
            let sum = sums.entry(owner).or_default();
            *sum = (sum.0 + block.size, sum.1 + 1);
        }
        let mut holders =
            try_collect(sums.into_iter().map(|(owner, (bytes, blocks))| Holder { owner, bytes, blocks }))?;
        holders.sort_unstable_by(|a, b| b.bytes.cmp(&a.bytes).then_with(|| a.owner.cmp(&b.owner)));
        Ok(holders)
    }
}

impl Owner {
    /// `None` for the blocks that have no tag, no label, or no call stack.
    pub fn name(&self) -> Option<String> {
        match self {
            Self::Tag(tag) => tag.map(tag_text),
            Self::Label(label) => label.as_deref().map(String::from),
            Self::Stream(handle) => Some(stream_text(Stream(*handle))),
            Self::CallStack(stack) => stack.map(|stack| stack.text.clone()),
        }
    }
}

/// Formats the owner for a message. A label is quoted, and its control characters are escaped. A call stack
/// takes lines of its own.
impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tag(None) => f.write_str("no tag"),
            Self::Label(None) => f.write_str("no label"),
            Self::Label(Some(label)) => match label.char_indices().nth(LONGEST_LABEL_SHOWN) {
                Some((end, _)) => write!(f, "{:?}...", &label[..end]),
                None => write!(f, "{label:?}"),
            },
            Self::CallStack(None) => f.write_str("\n      no call stack"),
            Self::CallStack(Some(stack)) => f.write_str(&frames_in_brief(&stack.text, "\n      ")),
            _ => f.write_str(&self.name().unwrap_or_default()),
        }
    }
}

/// Lists the `most` largest holders of each grouping. Each line starts with a newline, and a grouping without any
/// name is left out. If `blocks` is only a sample, sizes are estimates and block counts are not shown.
pub fn describe_holders(blocks: &[LiveBlock], is_sample: bool, most: usize) -> String {
    let mut text = String::new();
    for grouping in Grouping::ALL {
        let holders = grouping.holders(blocks).unwrap_or_default();
        if holders.iter().any(|holder| holder.owner.name().is_some()) {
            let is_tall = grouping == Grouping::CallStack;
            let show = |Holder { owner, bytes, blocks }: &Holder| {
                let amount =
                    if is_sample { format!("about {}", Bytes(*bytes)) } else { amount(*bytes, *blocks) };
                if is_tall { format!("{amount}{owner}") } else { format!("{owner} {amount}") }
            };
            let mut parts: Vec<_> = holders.iter().take(most).map(show).collect();
            if holders.len() > most {
                parts.push(format!("and {} more", holders.len() - most));
            }
            let (first, between) = if is_tall { ("\n    ", "\n    ") } else { (" ", "; ") };
            text += &format!("\n  by {}:{first}{}", grouping.name(), parts.join(between));
        }
    }
    text
}

/// Returns the frames that say most, each after `line_start`. A container or a framework can put dozens of frames
/// between the allocation and the program's own line, so those make way.
pub(super) fn frames_in_brief(stack: &str, line_start: &str) -> String {
    let has_site = !stack.lines().all(is_library_frame);
    let (mut text, mut shown, mut is_in_gap) = (String::new(), 0, false);
    for (depth, frame) in stack.lines().enumerate() {
        let is_shown =
            shown < FRAMES_SHOWN && (depth < INNERMOST_SHOWN || !has_site || !is_library_frame(frame));
        if is_shown || !is_in_gap {
            text.extend([line_start, if is_shown { frame } else { "..." }]);
        }
        (shown, is_in_gap) = (shown + usize::from(is_shown), !is_shown);
    }
    text
}

pub(super) fn amount(bytes: usize, blocks: usize) -> String {
    format!("{} in {blocks} block{}", Bytes(bytes), if blocks == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_reaches_the_programs_own_line_through_a_deep_library() {
        let stack = format!("{}leak (a.cu:3)\nmain (a.cu:9)", "f (/usr/include/v.h:1)\n".repeat(20));
        let expected = "|f (/usr/include/v.h:1)|f (/usr/include/v.h:1)|...|leak (a.cu:3)|main (a.cu:9)";
        assert_eq!(frames_in_brief(&stack, "|"), expected);
        assert_eq!(frames_in_brief(&"f (x.so)\n".repeat(9), "|"), format!("{}|...", "|f (x.so)".repeat(6)));
    }
}
