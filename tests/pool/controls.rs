//! What a host may change in a live pool: its limit and its peaks. Also the free that names no stream, and `trim_after`.

use std::time::{Duration, Instant};

use crate::rig::*;

const S: Stream = Stream::LEGACY;

#[test]
fn a_lower_limit_returns_only_what_it_must_and_a_higher_one_can_be_filled() {
    for rig in Rig::every_kind() {
        let kept = rig.busy(GIB, S);
        rig.cycle(GIB, S);
        rig.pool().set_limit(Location::Device, 3 * GIB / 2).unwrap();
        let least = if rig.pool().has_virtual_memory(Location::Device) { 3 * GIB / 2 } else { GIB };
        assert!((least..=3 * GIB / 2).contains(&rig.usage().held_bytes));
        assert_eq!(status(rig.request(&Request::new(GIB, S))), Status::OutOfMemory);

        rig.pool().set_limit(Location::Device, 2 * C).unwrap();
        rig.busy(C + GIB, S);
        rig.launch(kept, S);
        rig.pool().validate();
    }
}

#[test]
fn a_limit_below_what_live_blocks_touch_is_refused_with_the_cause() {
    let rig = Rig::new("");
    let blocks: Vec<_> = (0..64).map(|_| rig.busy(MIB, S)).collect();
    let refusal = |limit| rig.pool().set_limit(Location::Device, limit).unwrap_err();
    assert!(refusal(48 * MIB).message().contains("64 MiB are live"), "{}", refusal(48 * MIB));
    blocks.iter().step_by(2).for_each(|&block| rig.free(block, S));
    assert!(refusal(48 * MIB).message().contains("holds 64 MiB in the pages"), "{}", refusal(48 * MIB));
    assert_eq!(
        (refusal(0).status(), rig.usage().limit_bytes, rig.usage().live_bytes),
        (Status::OutOfMemory, C, 32 * MIB)
    );
    blocks.iter().skip(1).step_by(2).for_each(|&block| rig.launch(block, S));
}

#[test]
fn a_lower_limit_returns_idle_memory_beside_a_graphs() {
    let rig = Rig::new("");
    let stream = rig.gpu.create_stream();
    rig.gpu.begin_capture(stream);
    rig.cycle(GIB, stream);
    let graph = rig.gpu.end_capture(stream).unwrap();
    rig.cycle(2 * GIB, S);
    rig.pool().set_limit(Location::Device, 2 * GIB).unwrap();
    rig.gpu.launch_graph(&graph, stream);
    rig.gpu.destroy_graph(graph);
}

#[test]
fn a_lower_limit_does_not_wait_if_enough_is_clean() {
    let rig = Rig::on(Machine::new(Config { patience: Duration::ZERO, ..Config::default() }), "");
    let stream = rig.gpu.create_stream();
    let _waits_for_this_thread = rig.gpu.hold(stream);
    let (busy, idle) = (rig.busy(4 * MIB, stream), rig.allocate(2 * GIB, Stream::NONE));
    rig.free(busy, stream);
    rig.pool().deallocate_idle(idle.start).unwrap();
    rig.pool().set_limit(Location::Device, GIB).unwrap();
    assert_eq!(rig.gpu.stalls(), 0);
}

#[test]
fn a_capture_gets_its_warm_ups_memory_under_a_new_limit() {
    for (size, limit, warms_up_again) in [(GIB, GIB, false), (GIB, GIB, true), (10 * GIB, usize::MAX, true)] {
        let rig = Rig::new("");
        let (warm_up, stream) = (rig.gpu.create_stream(), rig.gpu.create_stream());
        rig.cycle(GIB, warm_up);
        rig.pool().set_limit(Location::Device, limit).unwrap();
        if warms_up_again {
            rig.cycle(size, warm_up);
        }
        rig.gpu.finish_all();
        rig.gpu.begin_capture(stream);
        rig.cycle(size, stream);
        rig.gpu.destroy_graph(rig.gpu.end_capture(stream).unwrap());
    }
}

#[test]
fn without_a_limit_the_holes_in_a_full_device_can_be_allocated() {
    let rig = Rig::new("");
    rig.pool().set_limit(Location::Device, usize::MAX).unwrap();
    assert_eq!(rig.usage().limit_bytes, 16 * GIB);
    rig.cycle(14 * GIB, S);
    rig.gpu.finish_all();
    let blocks: Vec<_> = (0..14 * 256).map(|_| rig.allocate(4 * MIB, S)).collect();
    blocks.iter().step_by(2).for_each(|&block| rig.free(block, S));
    rig.busy(8 * GIB, S);
}

#[test]
fn small_blocks_stay_apart_in_a_pool_that_was_lowered_to_a_few_pages() {
    let rig = Rig::new("");
    let (large, _) = (rig.busy(MIB, S), rig.busy(3 * MIB, S));
    rig.free(large, S);
    rig.pool().set_limit(Location::Device, 6 * MIB).unwrap();
    while rig.request(&Request::new(4 * KIB, S)).is_ok() {}
    rig.pool().validate();
}

#[test]
fn the_peaks_start_again_from_the_present() {
    let rig = Rig::new("");
    rig.busy(8 * MIB, S);
    rig.cycle(100 * MIB, S);
    rig.free(rig.request(&pinned(4 * MIB, S)).unwrap(), S);
    rig.pool().trim(0).unwrap();
    rig.pool().reset_peaks();
    let peaks = |usage: gpuarena::internal::space::Usage| (usage.peak_live_bytes, usage.peak_held_bytes);
    assert_eq!((peaks(rig.usage()), peaks(rig.pinned_usage())), ((8 * MIB, 8 * MIB), (0, 0)));
    rig.cycle(6 * MIB, S);
    rig.pool().reset_peaks();
    rig.cycle(2 * MIB, S);
    assert_eq!(peaks(rig.usage()), (10 * MIB, 14 * MIB));
}

#[test]
fn a_free_on_the_blocks_own_stream_is_warm_and_calls_no_driver() {
    let rig = Rig::new("");
    let (stream, other) = (rig.gpu.create_stream(), rig.gpu.create_stream());
    let block = rig.busy(4 * MIB, stream);
    let identified = rig.gpu.calls(Call::Identify);
    rig.pool().deallocate_on_own_stream(block.start).unwrap();
    assert_eq!(rig.gpu.calls(Call::Identify), identified);
    assert_eq!(status(rig.pool().deallocate_on_own_stream(block.start)), Status::InvalidPointer);
    let again = rig.busy(4 * MIB, stream);
    assert_eq!(again.start, block.start);

    rig.gpu.destroy_stream(stream);
    rig.pool().deallocate_on_own_stream(again.start).unwrap();
    rig.busy(C, other);
}

#[test]
fn a_block_whose_arena_went_to_another_stream_is_not_given_to_that_stream() {
    let rig = Rig::new("max_arenas=2");
    let block = rig.busy(4 * MIB, rig.gpu.create_stream());
    let later: Vec<_> = (0..4).map(|_| rig.gpu.create_stream()).collect();
    later.iter().for_each(|&stream| _ = rig.busy(KIB, stream));
    rig.pool().deallocate_on_own_stream(block.start).unwrap();
    later.iter().rev().for_each(|&stream| _ = rig.busy(4 * MIB, stream));
}

#[track_caller]
fn wait_until_held(rig: &Rig, at_most: usize) {
    let started = Instant::now();
    while rig.usage().held_bytes > at_most {
        assert!(started.elapsed() < Duration::from_secs(30), "{} bytes stay", rig.usage().held_bytes);
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn a_quiet_pool_gives_back_what_is_clean_without_a_context_wide_fence() {
    let rig = Rig::new("trim_after=20ms");
    let stream = rig.gpu.create_stream();
    rig.busy(64 * MIB, stream);
    rig.cycle(512 * MIB, stream);
    std::thread::sleep(Duration::from_millis(100));
    assert_eq!(rig.usage().held_bytes, 576 * MIB, "the work has not finished");
    rig.gpu.finish_all();
    wait_until_held(&rig, 64 * MIB);
    assert_eq!(rig.context_wide_calls(), 0);
}

#[test]
fn a_last_small_free_keeps_only_its_page_in_a_quiet_pool() {
    let rig = Rig::new("trim_after=100ms");
    let stream = rig.gpu.create_stream();
    rig.busy(KIB, stream);
    let blocks: Vec<_> = (0..512).map(|_| rig.busy(512 * KIB, stream)).collect();
    blocks.iter().for_each(|&block| rig.free(block, stream));
    rig.cycle(64 * KIB, stream);
    std::thread::sleep(Duration::from_millis(200));
    rig.gpu.finish_all();
    wait_until_held(&rig, 4 * MIB);
}

#[test]
fn a_pool_keeps_its_memory_until_the_period_is_over() {
    let rig = Rig::new("trim_after=1h");
    rig.cycle(512 * MIB, S);
    rig.gpu.finish_all();
    std::thread::sleep(Duration::from_millis(50));
    assert_eq!(rig.usage().held_bytes, 512 * MIB);
}
