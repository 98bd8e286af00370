//! The out-of-memory message and the leak report.

use std::fmt;

use super::holders::{amount, frames_in_brief};
use super::{LiveBlock, Owner, describe_holders, stream_text};
use crate::base::{Bytes, Location, Request};
use crate::driver::PAGE;
use crate::space::Usage;
use crate::stacks::CallStack;

const HOLDERS_IN_A_FAILURE: usize = 3;
const HOLDERS_IN_A_LEAK_REPORT: usize = 10;

pub struct OutOfMemory<'a> {
    pub request: &'a Request<'a>,
    pub call_stack: Option<&'static CallStack>,
    /// The last reason why the pool could not serve the request. It may be empty.
    pub obstacle: &'a str,
    pub usage: Usage,
    /// The usage of pinned memory, if the request also tried to spill there.
    pub host_too: Option<Usage>,
    pub live: &'a [LiveBlock],
    /// Whether `live` is only a sample, because there were too many blocks to list.
    pub is_sample: bool,
    /// The device's free and total bytes, if the request was for device memory.
    pub free_and_total: Option<(usize, usize)>,
    pub headroom: usize,
    pub has_virtual_memory: bool,
}

/// The first line is complete in itself, because some logs keep only one line.
impl fmt::Display for OutOfMemory<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { request, obstacle, usage, .. } = self;
        let memory = match (request.location, self.host_too) {
            (Location::Device, None) => "GPU",
            (Location::Device, Some(_)) => "GPU and shared host",
            (Location::Host, _) => "pinned host",
        };
        write!(f, "out of {memory} memory for a request of {} (", Bytes(request.size))?;
        if let Some(label) = request.label {
            write!(f, "{}, ", Owner::Label(Some(label.into())))?;
        }
        write!(
            f,
            "{}){}{obstacle}. ",
            stream_text(request.stream),
            if obstacle.is_empty() { "" } else { ": " }
        )?;
        let [live, held, waiting, limit] =
            [usage.live_bytes, usage.held_bytes, usage.waiting_bytes, usage.limit_bytes].map(Bytes);
        write!(f, "{live} is live, {held} is held, {waiting} is waiting and the limit is {limit}")?;
        if let Some((free, total)) = self.free_and_total {
            write!(f, "; the device has {} free of {}", Bytes(free), Bytes(total))?;
        }
        if let Some(host) = self.host_too {
            let [live, limit] = [host.live_bytes, host.limit_bytes].map(Bytes);
            write!(f, "; on the host {live} is live, and `host_limit` is {limit}")?;
        }
        write!(f, ". {}.", self.advice())?;
        if let Some(stack) = self.call_stack {
            write!(f, "\n  requested at:{}", frames_in_brief(&stack.text, "\n    "))?;
        }
        f.write_str(&describe_holders(self.live, self.is_sample, HOLDERS_IN_A_FAILURE))
    }
}

impl OutOfMemory<'_> {
    fn advice(&self) -> String {
        let Usage { live_bytes: live, held_bytes: held, waiting_bytes: waiting, limit_bytes: limit, .. } =
            self.usage;
        let option = if self.request.location == Location::Device { "limit" } else { "host_limit" };
        let (free, total) = self.free_and_total.unwrap_or((usize::MAX, usize::MAX));
        let (size, needed) = (self.request.size, live.saturating_add(self.request.size));
        let reachable = held.saturating_add(free.saturating_sub(self.headroom));
        // The limit counts whole pages.
        let least_limit = Bytes(needed.checked_next_multiple_of(PAGE).unwrap_or(needed));
        let others = total.saturating_sub(free).saturating_sub(held);
        if let Some(host) = self.host_too.filter(|_| size <= total) {
            let needed = Bytes(host.live_bytes.saturating_add(size));
            format!(
                "Free some blocks, or let the host take {needed}, in RAM and under the option `host_limit`"
            )
        } else if size > total {
            "The request is larger than the device: check how its size was computed".into()
        } else if needed > limit && limit < reachable && size > limit {
            format!("Raise the option `{option}` to at least {least_limit}")
        } else if needed > limit && limit < reachable {
            format!(
                "Free {}, or raise the option `{option}` to at least {least_limit}",
                Bytes(needed - limit)
            )
        } else if needed > reachable {
            let (missing, others, headroom) =
                (Bytes(needed - reachable), Bytes(others), Bytes(self.headroom));
            format!(
                "The device is {missing} short: free blocks, or some of the {others} that other programs and \
                 libraries use, or lower the option `headroom` ({headroom})"
            )
        } else if needed + waiting > limit.min(reachable) {
            "Freed memory is still in use: let queued work finish, or destroy the graphs or imports that hold it".into()
        } else if self.has_virtual_memory {
            format!(
                "Live blocks keep the rest of their pages: free some small ones, or raise the option `{option}`"
            )
        } else {
            format!("No slab has a hole this large: free some blocks, or raise the option `{option}`")
        }
    }
}

/// Describes the blocks that were never freed, if there are any. `when` is a phrase such as "at exit".
pub fn leak_report(live: &[LiveBlock], location: Location, device: i32, when: &str) -> Option<String> {
    let largest = live.iter().max_by_key(|block| block.size)?;
    Some(format!(
        "{} of {} memory was never freed {when} (device {device}); the largest block is {} at {}{}",
        amount(live.iter().map(|block| block.size).sum(), live.len()),
        if location == Location::Device { "GPU" } else { "pinned host" },
        Bytes(largest.size),
        largest.start,
        describe_holders(live, false, HOLDERS_IN_A_LEAK_REPORT),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::{GIB, Stream};

    /// Everything in GiB, on a device of 80.
    fn advice(
        size: usize,
        [live, held, waiting, limit, free]: [usize; 5],
        has_virtual_memory: bool,
    ) -> String {
        let [live_bytes, held_bytes, waiting_bytes, limit_bytes] =
            [live, held, waiting, limit].map(|n| n * GIB);
        let usage = Usage { live_bytes, held_bytes, waiting_bytes, limit_bytes, ..Usage::default() };
        let (request, free_and_total) = (&Request::new(size * GIB, Stream(0)), Some((free * GIB, 80 * GIB)));
        OutOfMemory {
            request,
            call_stack: None,
            obstacle: "",
            host_too: None,
            usage,
            live: &[],
            is_sample: false,
            free_and_total,
            headroom: GIB,
            has_virtual_memory,
        }
        .advice()
    }

    #[test]
    fn the_advice_fits_the_cause() {
        for (size, figures, has_virtual_memory, expected) in [
            (81, [0, 0, 0, 80, 80], true, "larger than the device"),
            (9, [0, 0, 0, 8, 80], true, "Raise the option `limit` to at least 9 GiB"),
            (3, [7, 7, 0, 8, 73], true, "Free 2 GiB, or raise the option `limit` to at least 10 GiB"),
            (9, [7, 7, 0, 80, 3], true, "7 GiB short: free blocks, or some of the 70 GiB that other"),
            (9, [75, 75, 0, 80, 4], true, "6 GiB short"),
            (3, [2, 8, 6, 8, 72], true, "still in use"),
            (3, [2, 8, 0, 8, 72], true, "rest of their pages"),
            (3, [2, 8, 0, 8, 72], false, "No slab"),
        ] {
            let advice = advice(size, figures, has_virtual_memory);
            assert!(advice.contains(expected), "{expected}: {advice}");
        }
    }
}
