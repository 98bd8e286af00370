//! A large block changes its size with its pages, and any other is copied.

use gpuarena::internal::base::Kind;
use gpuarena::internal::driver::PAGE;
use gpuarena::internal::tags::Tag;

use crate::rig::*;

const S: Stream = Stream::LEGACY;
const LIMIT: usize = 512 * MIB;

fn small_rig(options: &str) -> Rig {
    Rig::new(&format!("limit={LIMIT},{options}"))
}

/// Resizes the block under running work, and checks that the pages which it keeps are in their old order.
#[track_caller]
fn resize(rig: &Rig, old: Buffer, size: usize, stream: Stream) -> Buffer {
    let marks = |buffer: Buffer| -> Vec<_> {
        let kept = (0..size.min(old.size)).step_by(PAGE);
        kept.map(|offset| rig.gpu.mark(buffer.start + offset)).collect()
    };
    (0..old.size).step_by(PAGE).for_each(|offset| rig.gpu.set_mark(old.start + offset, offset as u64 + 1));
    let before = marks(old);
    let new = Buffer { start: rig.pool().reallocate(old.start, size, stream).unwrap(), size, ..old };
    assert_eq!(marks(new), before);
    assert_eq!(rig.pool().block_info(new.start + (size - 1)).unwrap().start, new.start);
    rig.launch(new, stream);
    rig.pool().validate();
    new
}

/// Returns a block of `size` bytes, and the live one right behind it.
fn hemmed_in(rig: &Rig, size: usize) -> (Buffer, Buffer) {
    let (block, neighbour) = (rig.busy(size, S), rig.busy(MIB, S));
    assert_eq!(block.start + size, neighbour.start);
    (block, neighbour)
}

#[test]
fn a_block_grows_in_place_to_the_whole_limit() {
    let rig = small_rig("");
    let first = rig.busy(8 * MIB, S);
    let last = (2..=64).fold(first, |block, step| resize(&rig, block, step * 8 * MIB, S));
    assert_eq!((last.start, last.size, rig.usage().peak_live_bytes), (first.start, LIMIT, LIMIT));
    assert_eq!(
        (rig.gpu.calls(Call::Copy), rig.usage().views, rig.pool().stats(Location::Device).waits),
        (0, 0, 0)
    );
}

#[test]
fn a_block_with_a_neighbour_moves_to_a_view_and_copies_only_the_page_that_they_share() {
    let rig = small_rig("");
    let (mut block, _) = hemmed_in(&rig, 9 * MIB);
    while block.size < LIMIT / 100 * 97 {
        block = resize(&rig, block, (block.size + block.size / 8).min(LIMIT / 100 * 97), S);
        assert!(rig.usage().held_bytes <= block.size + 3 * PAGE);
    }
    assert_eq!((rig.gpu.calls(Call::Copy), rig.pool().stats(Location::Device).waits), (1, 0));
    assert_eq!(rig.usage().live_bytes, block.size + MIB);
}

#[test]
fn a_block_grows_over_scattered_holes_and_another_streams_cache() {
    let rig = small_rig("");
    let (block, other) = (rig.busy(64 * MIB, S), rig.gpu.create_stream());
    let fill: Vec<_> = (0..56).map(|_| rig.busy(8 * MIB, other)).collect();
    fill.iter().skip(1).step_by(2).for_each(|&hole| rig.free(hole, other));
    resize(&rig, block, (64 + 28 * 8) * MIB, S);
}

#[test]
fn growth_that_repeats_maps_nothing() {
    let rig = small_rig("");
    let pass = || {
        let (first, neighbour) = hemmed_in(&rig, 9 * MIB);
        let last = (2..40).fold(first, |block, step| resize(&rig, block, step * 9 * MIB, S));
        [last, neighbour].into_iter().for_each(|block| rig.free(block, S));
        rig.gpu.mapping_calls()
    };
    let calls: Vec<_> = (0..6).map(|_| pass()).collect();
    assert_eq!(calls[1], calls[5], "{calls:?}");
}

#[test]
fn a_block_shrinks_in_place_and_its_rest_waits_for_its_stream() {
    let rig = small_rig("");
    let other = rig.gpu.create_stream();
    let (first, _) = hemmed_in(&rig, 64 * MIB);
    let in_view = resize(&rig, first, 400 * MIB, S);
    assert_eq!(resize(&rig, in_view, 100, S).start, in_view.start);
    let plain = rig.busy(500 * MIB, other);
    assert_eq!(resize(&rig, plain, 31 * MIB, other).start, plain.start);
    rig.busy(470 * MIB, S);
    assert_eq!(rig.gpu.calls(Call::Copy), 0);
}

#[test]
fn small_blocks_and_slabs_are_copied_and_keep_their_label_and_kind() {
    for (options, size) in [("", 1000), ("pages=slabs", 64 * MIB), ("", 64 * MIB)] {
        let rig = small_rig(options);
        let request = Request { label: Some("rays"), kind: Kind::DeviceOnly, ..Request::new(size, S) };
        let start = rig.pool().reallocate(rig.request(&request).unwrap().start, 2 * size, S).unwrap();
        assert_eq!(rig.gpu.calls(Call::Copy), u64::from(size == 1000 || !options.is_empty()));
        assert_eq!(
            (rig.usage().live_bytes, rig.pool().block_info(start).unwrap().kind),
            (2 * size, Kind::DeviceOnly)
        );
        let refusal = rig.request(&Request::new(LIMIT, S)).unwrap_err();
        assert!(refusal.message().contains("rays"), "{refusal}");
    }
}

#[test]
fn a_block_that_another_stream_or_a_graph_reads_is_copied() {
    let rig = small_rig("");
    let (block, other) = (rig.allocate(64 * MIB, S), rig.gpu.create_stream());
    rig.pool().record_stream(block.start, other).unwrap();
    let grown =
        Buffer { start: rig.pool().reallocate(block.start, 80 * MIB, S).unwrap(), size: 80 * MIB, ..block };
    assert!(!overlap(block, grown));

    rig.gpu.finish_all();
    rig.gpu.begin_capture(other);
    let captured = rig.pool().reallocate(grown.start, 90 * MIB, other).unwrap();
    let graph = rig.gpu.end_capture(other).unwrap();
    assert!(captured != grown.start && rig.usage().waiting_bytes >= grown.size);
    rig.gpu.launch_graph(&graph, other);
    rig.gpu.destroy_graph(graph);
}

#[test]
fn a_refusal_leaves_the_block_as_it_was_and_says_why() {
    let rig = small_rig("");
    let (block, _) = hemmed_in(&rig, 300 * MIB);
    for size in [LIMIT, LIMIT + 1, usize::MAX] {
        let error = rig.pool().reallocate(block.start, size, S).unwrap_err();
        assert!(error.is_out_of_memory() && error.message().contains("is unchanged"), "{error}");
    }
    assert_eq!(status(rig.pool().reallocate(block.start, MIB, Stream::NONE)), Status::InvalidArgument);
    assert_eq!(status(rig.pool().reallocate(block.start + 512, MIB, S)), Status::InvalidPointer);
    rig.pool().push_tag(Tag(1)).unwrap();
    for request in [pinned(MIB, S), stacked(MIB, S), Request { kind: Kind::Image, ..Request::new(MIB, S) }] {
        assert_eq!(
            status(rig.pool().reallocate(rig.request(&request).unwrap().start, 9, S)),
            Status::Unsupported
        );
    }
    resize(&rig, block, 490 * MIB, S);
}

#[test]
fn the_callback_and_the_remedy_are_about_what_a_block_lacks() {
    let rig = small_rig("");
    let (block, _) = (rig.busy(400 * MIB, S), rig.busy(100 * MIB, S));
    rig.pool().set_oom_callback(Some(std::sync::Arc::new(|size| {
        assert_eq!(size, 20 * MIB);
        false
    })));
    let error = rig.pool().reallocate(block.start, 420 * MIB, S).unwrap_err();
    assert!(
        error.message().contains("Free 8 MiB, or raise the option `limit` to at least 520 MiB"),
        "{error}"
    );
    rig.pool().set_limit(Location::Device, 520 * MIB).unwrap();
    resize(&rig, block, 420 * MIB, S);
}

#[test]
fn a_driver_failure_at_any_call_leaves_the_block_as_it_was() {
    for (size, failure) in
        [9 * MIB, MIB].into_iter().flat_map(|size| [(size, Status::Driver), (size, Status::OutOfMemory)])
    {
        for calls in 0..50 {
            let rig = small_rig("");
            let (block, _) = hemmed_in(&rig, size);
            let memory = rig.gpu.physical(block.start, size);
            rig.gpu.fail_after(calls, failure);
            let result = rig.pool().reallocate(block.start, 20 * MIB, S);
            rig.gpu.cancel_failure();
            rig.pool().validate();
            if result.is_err() {
                assert_eq!(
                    (rig.gpu.physical(block.start, size), rig.usage().live_bytes),
                    (memory, size + MIB)
                );
                rig.pool().reallocate(block.start, 20 * MIB, S).unwrap();
            }
        }
    }
}

#[test]
fn growth_evicts_only_for_what_it_adds() {
    let rig = small_rig("fallback,ram_headroom=0");
    let block = rig.allocate(256 * MIB, S);
    let texture = Request { kind: Kind::Texture, ..Request::new(64 * MIB, S) };
    (0..4).for_each(|_| _ = rig.request(&texture).unwrap());
    resize(&rig, block, 300 * MIB, S);
    assert_eq!(rig.pinned_usage().live_bytes, 64 * MIB);
}

#[test]
fn growth_waits_rather_than_pass_max_unclean() {
    for freed_on in [Stream::NONE, S] {
        let rig = Rig::new("max_unclean=8MiB");
        let stream = rig.gpu.create_stream();
        let block = rig.busy(64 * MIB, stream);
        rig.free(rig.busy(GIB, S), freed_on);
        resize(&rig, block, 512 * MIB, stream);
        assert_eq!(rig.usage().held_bytes, GIB + 64 * MIB);
    }
}

#[test]
fn a_block_too_large_to_copy_waits_for_the_work_on_its_old_views() {
    let rig = Rig::new("limit=1GiB");
    let mut block = rig.busy(600 * MIB, S);
    for size in [640 * MIB, 600 * MIB].repeat(70) {
        // This takes the page behind the block, so each growth needs a new view.
        rig.busy(2 * MIB, S);
        block = Buffer { start: rig.pool().reallocate(block.start, size, S).unwrap(), size, ..block };
        rig.launch(block, S);
    }
    assert!(rig.gpu.stalls() > 0 && rig.gpu.calls(Call::Copy) == 0);
}
