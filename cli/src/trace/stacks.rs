//! Keeps each frame and each call stack of a trace once.

use std::collections::HashMap;
use std::hash::Hash;

/// A deeper stack loses its outermost frames. PyTorch's, with both Python and C++ in them, are the deepest.
pub const MOST_FRAMES: usize = 512;

#[derive(Default)]
pub struct Stacks {
    frames: HashMap<String, u32>,
    /// They count from 1, since 0 stands for no stack.
    stacks: HashMap<Vec<u32>, u32>,
}

impl Stacks {
    pub fn frame(&mut self, text: &str) -> u32 {
        let next = self.frames.len() as u32;
        self.frames.get(text).copied().unwrap_or_else(|| *self.frames.entry(text.into()).or_insert(next))
    }

    /// The frames come innermost first, here and in `of_text`.
    pub fn of_frames(&mut self, frames: Vec<u32>) -> u32 {
        let next = self.stacks.len() as u32 + 1;
        if frames.is_empty() { 0 } else { *self.stacks.entry(frames).or_insert(next) }
    }

    /// `text` has a frame on each line.
    pub fn of_text(&mut self, text: &str) -> u32 {
        let frames = text.lines().take(MOST_FRAMES).map(|frame| self.frame(frame)).collect();
        self.of_frames(frames)
    }

    /// Returns the frames and the stacks, each by its number.
    pub fn finish(self) -> (Vec<String>, Vec<Vec<u32>>) {
        (by_number(self.frames, 0), by_number(self.stacks, 1))
    }
}

/// Lists the keys by their values, which count from `first`. The places before it are empty.
pub fn by_number<T: Clone + Default + Hash>(numbers: HashMap<T, u32>, first: usize) -> Vec<T> {
    let mut list = vec![T::default(); first + numbers.len()];
    numbers.into_iter().for_each(|(key, number)| list[number as usize] = key);
    list
}
