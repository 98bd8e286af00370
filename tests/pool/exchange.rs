//! Streams share their large free blocks while that saves memory, and are warm otherwise.

use gpuarena::internal::tags::Tag;

use crate::rig::*;

#[test]
fn streams_that_take_turns_share_their_memory() {
    let rig = Rig::new("");
    let streams = [(); 4].map(|()| rig.gpu.create_stream());
    streams.into_iter().for_each(|stream| rig.pool().register_stream(stream).unwrap());
    let round = || {
        for stream in streams {
            let blocks = [100 * MIB, 60 * MIB, 40 * MIB].map(|size| rig.busy(size, stream));
            rig.gpu.finish_all();
            blocks.into_iter().for_each(|block| rig.free(block, stream));
        }
        rig.gpu.mapping_calls()
    };
    let rounds = [(); 6].map(|()| round());
    assert_eq!((rig.usage().peak_held_bytes, rounds[1]), (200 * MIB, rounds[5]));

    // Once one stream is left, its calls are warm again.
    (0..5000).for_each(|_| _ = rig.cycle(MIB, streams[0]));
    let calls = rig.gpu.total_calls();
    (0..100).for_each(|_| rig.free(rig.allocate(MIB, streams[0]), streams[0]));
    assert_eq!(rig.gpu.total_calls(), calls);
}

#[test]
fn streams_that_overlap_grow_and_stop_mapping() {
    let (rig, mut random) = (Rig::new(""), fastrand::Rng::with_seed(3));
    let streams = [(); 4].map(|()| rig.gpu.create_stream());
    streams.into_iter().for_each(|stream| rig.pool().register_stream(stream).unwrap());
    let mut live = [None; 8];
    for turn in 0..4000 {
        let stream = streams[turn % 4];
        live[turn % 8].take().into_iter().for_each(|block| rig.free(block, stream));
        live[turn % 8] = Some(rig.busy(random.usize(MIB..32 * MIB), stream));
        if turn % 400 == 399 {
            rig.gpu.finish_all();
        }
    }
    // Each page is mapped once at its own address.
    let in_views = rig.gpu.calls(Call::Map) - rig.gpu.calls(Call::CreatePage);
    assert!(in_views < 50 && rig.usage().held_bytes < 600 * MIB, "{in_views} in views: {:?}", rig.usage());
}

/// Makes two registered streams share their large blocks, and returns one of them.
fn start_sharing(rig: &Rig) -> Stream {
    let streams = [(); 2].map(|()| rig.gpu.create_stream());
    for stream in streams {
        rig.pool().register_stream(stream).unwrap();
    }
    for stream in [streams, streams].concat() {
        let blocks = [100 * MIB, 60 * MIB].map(|size| rig.busy(size, stream));
        blocks.into_iter().for_each(|block| rig.free(block, stream));
    }
    let calls = rig.gpu.total_calls();
    rig.cycle(MIB, streams[0]);
    assert!(rig.gpu.total_calls() > calls, "the streams do not share");
    streams[0]
}

#[test]
fn blocks_that_streams_do_not_share_stay_warm() {
    for request in [stacked(4 * MIB, Stream::LEGACY), Request::new(KIB, Stream::LEGACY)] {
        let rig = Rig::new("");
        let stream = start_sharing(&rig);
        rig.pool().push_tag(Tag(1)).unwrap();
        let round = || {
            (0..200).for_each(|_| rig.free(rig.request(&Request { stream, ..request }).unwrap(), stream));
            rig.gpu.total_calls()
        };
        let rounds = [(); 3].map(|()| round());
        assert_eq!(rounds[1], rounds[2], "{request:?}");
    }
}

/// A slot, and the size of its next block. The old block is freed afterwards. A size of zero only frees.
type Assignment = (usize, usize);

/// The calls of a small language model that reads a prompt, whose activations take `unit` bytes, and adds three tokens.
fn generation(unit: usize) -> Vec<Assignment> {
    const LOGITS: usize = 4;
    let mut calls = Vec::new();
    for token in 0..4 {
        let activation = if token == 0 { unit } else { 32 * KIB };
        for layer in 0..6 {
            let cache = unit + token * 32 * KIB;
            calls.extend(
                [2, 2, 1, 1, 1, 1, 1, 1].iter().enumerate().map(|(at, units)| (at % 4, units * activation)),
            );
            calls.extend([(LOGITS + 1 + 2 * layer, cache), (LOGITS + 2 + 2 * layer, cache)]);
            calls.extend(
                [1, 1, 2, 2, 1, 3, 3, 3, 1, 1]
                    .iter()
                    .enumerate()
                    .map(|(at, units)| (at % 4, units * activation)),
            );
        }
        calls.push((LOGITS, 16 * activation));
    }
    calls.extend((0..17).map(|slot| (slot, 0)));
    calls
}

/// Runs the programs side by side, a stream each, on a GPU that catches up about once in ten calls.
fn interleave(rig: &Rig, programs: Vec<(Stream, Vec<Assignment>)>, random: &mut fastrand::Rng) {
    let mut running: Vec<_> =
        programs.into_iter().map(|(stream, calls)| (stream, calls.into_iter(), [None; 17])).collect();
    while !running.is_empty() {
        let index = random.usize(..running.len());
        let (stream, calls, slots) = &mut running[index];
        match calls.next() {
            Some((slot, size)) => {
                let block = (size > 0).then(|| rig.busy(size, *stream));
                std::mem::replace(&mut slots[slot], block).into_iter().for_each(|old| rig.free(old, *stream));
            }
            None => _ = running.swap_remove(index),
        }
        if random.usize(..10) == 0 {
            rig.gpu.finish_all();
        }
    }
}

/// Some requests of each step get a kept view. They miss, but the pool would not grow for them.
#[test]
fn streams_that_have_stopped_sharing_stay_warm() {
    let gpu = Machine::new(Config { device_bytes: 80 * GIB, ..Config::default() });
    let (rig, mut random) = (Rig::on(gpu, "limit=80GiB"), fastrand::Rng::with_seed(1));
    rig.allocate(830 * MIB, Stream::LEGACY);
    let streams = [(); 4].map(|()| rig.gpu.create_stream());
    let mut run = |steps: usize| {
        for step in 0..steps {
            let prompt = |at: usize| generation((128 + (step + at) % 4 * 200) * 32 * KIB);
            interleave(&rig, (0..4).map(|at| (streams[at], prompt(at))).collect(), &mut random);
        }
        (rig.gpu.mapping_calls(), rig.gpu.calls(Call::Record), rig.context_wide_calls())
    };
    let warm = run(64);
    assert!(rig.usage().views > 0);
    assert_eq!(run(800), warm);
}
