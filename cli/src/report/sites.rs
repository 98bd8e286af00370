//! Sorts the blocks by where they come from. A *site* is a call stack with a tag and a label. A block that has neither
//! a stack nor a label counts by its size, so that the charts of any trace have something to show.

use std::collections::HashMap;

use gpuarena::internal::base::{Bytes, MIB};
use gpuarena::internal::stacks::is_library_frame;
use serde::Serialize;

use crate::trace::{Block, Trace};

/// These bound the sites' share of the page. The sites that ever hold most are kept, and the rest become site 0.
const MOST_SITES: usize = 20_000;
const MOST_FRAME_USES: usize = 400_000;
const MOST_TEXT_BYTES: usize = 3 * MIB;
const LONGEST_NAME: usize = 200;
const LONGEST_FRAME: usize = 640;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    stack: u32,
    tag: u32,
    label: u32,
    size_power: Option<u32>,
}

#[derive(Serialize)]
pub struct Site {
    /// Innermost first. The label and the tag count as the innermost and the outermost frame.
    frames: Vec<u32>,
    /// The frame that names it: the program's own innermost one, if there is any.
    name: u32,
}

#[derive(Default, Serialize)]
pub struct Sites {
    pub sites: Vec<Site>,
    frames: Vec<String>,
    library_frames: Vec<u32>,
    #[serde(skip)]
    pub of_block: Vec<u32>,
    #[serde(skip)]
    numbers: HashMap<String, u32>,
    #[serde(skip)]
    text_bytes: usize,
}

impl Sites {
    pub fn of(trace: &Trace) -> Self {
        let (mut numbers, mut keys) = (HashMap::new(), Vec::new());
        let mut number_of = |block: &Block| {
            let Block { stack, tag, label, size, .. } = *block;
            let key = Key {
                stack,
                tag,
                label,
                size_power: size.checked_ilog2().filter(|_| stack == 0 && label == 0),
            };
            *numbers.entry(key).or_insert_with(|| {
                keys.push(key);
                keys.len() as u32 - 1
            })
        };
        let mut of_block: Vec<_> = trace.blocks.iter().map(&mut number_of).collect();
        let (mut live, mut peaks) = (vec![0; keys.len()], vec![0; keys.len()]);
        for call in &trace.calls {
            let key = of_block[call.block as usize] as usize;
            live[key] += trace.change_of(call);
            peaks[key] = live[key].max(peaks[key]);
        }
        let mut by_peak: Vec<_> = (0..keys.len()).filter(|&key| peaks[key] > 0).collect();
        by_peak.sort_by_key(|&key| -peaks[key]);

        let (mut this, mut site_of_key, mut frame_uses) = (Self::default(), vec![0; keys.len()], 0);
        let others = this.frame("smaller sites".into(), false);
        this.sites.push(Site { frames: vec![others], name: others });
        for key in by_peak.into_iter().take(MOST_SITES) {
            if frame_uses > MOST_FRAME_USES || this.text_bytes > MOST_TEXT_BYTES {
                break;
            }
            let site = this.site(trace, keys[key]);
            (site_of_key[key], frame_uses) = (this.sites.len() as u32, frame_uses + site.frames.len());
            this.sites.push(site);
        }
        of_block.iter_mut().for_each(|number| *number = site_of_key[*number as usize]);
        Self { of_block, ..this }
    }

    pub fn name(&self, site: u32) -> &str {
        &self.frames[self.sites[site as usize].name as usize]
    }

    fn site(&mut self, trace: &Trace, key: Key) -> Site {
        let mut name =
            |index: u32| (index != 0).then(|| self.frame(shortened(&trace.names[index as usize]), false));
        let (label, tag) = (name(key.label), name(key.tag));
        let unnamed = if trace.frames.is_empty() { "" } else { "no call stack, " };
        let size = key.size_power.map(|power| self.frame(format!("{unnamed}{}", size_class(power)), false));
        let (mut frames, mut own) = (Vec::from_iter(label.or(size)), None);
        let innermost = frames.len();
        for &frame in &trace.stacks[key.stack as usize] {
            let text = cut(&trace.frames[frame as usize], LONGEST_FRAME);
            let is_library = is_library_frame(&text);
            frames.push(self.frame(text, is_library));
            own = own.or(frames.last().copied().filter(|_| !is_library));
        }
        let name = own.or(frames.get(innermost).copied()).or(label).or(tag).unwrap_or_else(|| frames[0]);
        frames.extend(tag);
        Site { frames, name }
    }

    fn frame(&mut self, text: String, is_library: bool) -> u32 {
        *self.numbers.entry(text).or_insert_with_key(|text| {
            let number = self.frames.len() as u32;
            // In the page, an escaped character takes up to six bytes.
            self.text_bytes += text.len() + 5 * text.matches(|c| c < ' ' || "<\"\\".contains(c)).count();
            self.frames.push(text.clone());
            self.library_frames.extend(is_library.then_some(number));
            number
        })
    }
}

pub fn cut(text: &str, longest: usize) -> String {
    text.char_indices().nth(longest).map_or_else(|| text.into(), |(end, _)| format!("{}…", &text[..end]))
}

pub fn shortened(name: &str) -> String {
    cut(name, LONGEST_NAME)
}

pub fn size_class(power: u32) -> String {
    format!("{} to {}", Bytes(1 << power), Bytes((1usize << power).saturating_mul(2)))
}
