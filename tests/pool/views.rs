//! A request that no free block fits gets a view over free pages.

use gpuarena::internal::driver::PAGE;
use gpuarena::internal::tags::Tag;

use crate::changing_sizes::churn;
use crate::rig::*;

const S: Stream = Stream::LEGACY;
const LIMIT: usize = 256 * MIB;
const HOLE: usize = 8 * MIB;

fn small_rig(options: &str) -> Rig {
    Rig::new(&format!("limit={LIMIT},host_limit={LIMIT},{options}"))
}

/// Fills the limit with blocks like `request`, frees every other one under running work, and returns the rest.
fn perforate(rig: &Rig, request: Request, user: Stream) -> Vec<Buffer> {
    let blocks: Vec<_> =
        (0..LIMIT / HOLE).map(|_| rig.request(&Request { size: HOLE, ..request }).unwrap()).collect();
    blocks.iter().for_each(|&block| rig.launch(block, user));
    blocks.iter().step_by(2).for_each(|&block| rig.free(block, request.stream));
    blocks.into_iter().skip(1).step_by(2).collect()
}

fn perforated(options: &str) -> (Rig, Vec<Buffer>) {
    let rig = small_rig(options);
    let kept = perforate(&rig, Request::new(1, S), S);
    (rig, kept)
}

#[test]
fn a_view_over_what_the_stream_freed_needs_no_wait_and_no_new_page() {
    let (rig, _) = perforated("");
    let created = rig.gpu.calls(Call::CreatePage);
    let block = rig.busy(LIMIT / 2, S);
    assert_eq!(
        (rig.usage().views, rig.gpu.calls(Call::CreatePage), rig.gpu.calls(Call::Unmap)),
        (1, created, 0)
    );
    assert_eq!(rig.pool().stats(Location::Device).waits, 0);
    assert_eq!(rig.pool().block_info(block.start + LIMIT / 3).unwrap().start, block.start);
    rig.pool().validate();
}

#[test]
fn a_kept_view_serves_again_and_its_front_serves_a_smaller_request() {
    let (rig, _) = perforated("");
    let first = rig.cycle(100 * MIB, S);
    let calls = rig.gpu.mapping_calls();
    for size in [100 * MIB, 30 * MIB + 512, 100 * MIB] {
        assert_eq!(rig.cycle(size, S).start, first.start);
        // The pages are free under their own addresses in between.
        rig.cycle(HOLE, S);
    }
    assert_eq!(rig.gpu.mapping_calls(), calls);
}

#[test]
fn a_growing_request_extends_its_view() {
    let (rig, _) = perforated("");
    let first = rig.cycle(40 * MIB, S);
    let mapped = rig.gpu.calls(Call::Map);
    (21..=36).for_each(|pages| assert_eq!(rig.cycle(pages * PAGE, S).start, first.start));
    assert_eq!((rig.usage().views, rig.gpu.calls(Call::Map) - mapped), (1, 16));
    rig.pool().validate();
}

#[test]
fn another_stream_gets_the_pages_under_a_view_only_after_its_work() {
    let (rig, _) = perforated("");
    let other = rig.gpu.create_stream();
    rig.cycle(LIMIT / 2, S);
    let blocks: Vec<_> = (0..LIMIT / 2 / HOLE).map(|_| rig.busy(HOLE, other)).collect();
    blocks.into_iter().for_each(|block| rig.free(block, other));
    rig.busy(LIMIT / 2, S);
    rig.gpu.assert_clean();
}

#[test]
fn a_trim_cuts_a_view_short_behind_its_live_block() {
    let (rig, kept) = perforated("");
    rig.cycle(LIMIT / 2, S);
    let front = rig.allocate(20 * MIB, S);
    rig.pool().trim(0).unwrap();
    assert_eq!(rig.usage().held_bytes, LIMIT / 2 + 20 * MIB);
    rig.launch(front, S);
    rig.pool().validate();
    kept.into_iter().chain([front]).for_each(|block| rig.free(block, S));
    rig.pool().trim(0).unwrap();
    assert_eq!((rig.usage().held_bytes, rig.usage().views, rig.usage().view_bytes), (0, 0, 0));
}

#[test]
fn pinned_memory_has_views_that_the_cpu_reaches() {
    let rig = small_rig("");
    perforate(&rig, pinned(1, S), S);
    let block = rig.request(&pinned(LIMIT / 2, S)).unwrap();
    rig.gpu.touch(block.start, block.size, block.owner);
    assert_eq!((rig.pinned_usage().views, rig.pinned_usage().held_bytes), (1, LIMIT));
}

#[test]
fn a_plain_block_never_takes_the_address_of_a_popped_view() {
    let rig = small_rig("");
    rig.pool().push_tag(Tag(1)).unwrap();
    let kept = perforate(&rig, stacked(1, S), S);
    let popped = rig.request(&stacked(LIMIT / 2, S)).unwrap();
    assert_eq!(rig.usage().views, 1);
    rig.pool().pop_tag(Tag(1)).unwrap();
    perforate(&rig, Request::new(1, S), S);
    let plain = rig.busy(LIMIT / 2, S);
    kept.into_iter().chain([popped]).for_each(|late| rig.free(late, S));
    assert_eq!(rig.pool().block_info(plain.start).unwrap().size, plain.size);
}

#[test]
fn a_graph_keeps_its_view_through_a_trim() {
    let (rig, _) = perforated("");
    let stream = rig.gpu.create_stream();
    rig.gpu.finish_all();
    rig.pool().trim(LIMIT / 4 * 3 / 2).unwrap();
    rig.gpu.begin_capture(stream);
    rig.cycle(90 * MIB, stream);
    let graph = rig.gpu.end_capture(stream).unwrap();
    rig.pool().trim(0).unwrap();
    assert_eq!(rig.usage().views, 1);
    rig.gpu.launch_graph(&graph, stream);
    rig.gpu.destroy_graph(graph);
    rig.gpu.finish_all();
    rig.pool().trim(0).unwrap();
    assert_eq!((rig.usage().views, rig.usage().held_bytes), (0, LIMIT / 2));
}

#[test]
fn a_failure_while_mapping_a_view_changes_nothing() {
    for call in 0..80 {
        let (rig, _) = perforated("");
        rig.gpu.fail_after(call, Status::Driver);
        let outcome = rig.request(&Request::new(LIMIT / 2, S));
        rig.gpu.cancel_failure();
        rig.pool().validate();
        rig.launch(outcome.unwrap_or_else(|_| rig.allocate(LIMIT / 2, S)), S);
    }
}

#[test]
fn a_running_kernel_gets_no_second_address_of_a_page() {
    let (rig, _) = perforated("");
    rig.request(&Request { for_running_kernel: true, ..Request::new(LIMIT / 2, Stream::NONE) }).unwrap();
    assert_eq!(rig.usage().views, 0);
}

#[test]
fn with_room_the_pool_holds_little_more_than_is_live() {
    let rig = Rig::new("");
    perforate(&rig, Request::new(1, S), S);
    rig.busy(LIMIT / 2 + 20 * MIB, S);
    assert_eq!(rig.usage().peak_held_bytes, LIMIT + 20 * MIB);
}

#[test]
fn holes_between_the_large_pages_of_a_whole_device_serve_larger_blocks() {
    for size in [100 * MIB, 101 * MIB + 512] {
        let rig = Rig::on(
            Machine::new(Config { device_bytes: 80 * GIB, ..Config::default() }),
            "limit=80GiB,headroom=0",
        );
        let fill = |size| std::iter::from_fn(|| rig.request(&Request::new(size, S)).ok()).collect::<Vec<_>>();
        fill(size).into_iter().step_by(2).for_each(|block| rig.free(block, S));
        fill(250 * MIB);
        // A block of the second size also shares a page of 2 MiB with each neighbour.
        let least = 80 * GIB / 100 * if size % PAGE == 0 { 99 } else { 98 };
        assert!(rig.usage().live_bytes > least, "{:?}", rig.usage());
    }
}

#[test]
fn size_classes_share_the_only_page() {
    for sizes in [[256, 32 * KIB, MIB, 32 * KIB], [MIB, 32 * KIB, 256, 256]] {
        let rig = Rig::new("limit=2MiB");
        let mut blocks = vec![rig.busy(sizes[0], S)];
        rig.cycle(sizes[1], rig.gpu.create_stream());
        blocks.extend([rig.busy(sizes[2], S), rig.busy(sizes[3], S)]);
        rig.pool().validate();
        blocks.into_iter().for_each(|block| rig.free(block, S));
    }
}

/// Returns a pool at its limit whose free memory is clean and lies in holes, and a stream that is capturing.
fn perforated_and_capturing() -> (Rig, Stream) {
    let rig = small_rig("");
    perforate(&rig, Request::new(1, Stream::NONE), S);
    rig.gpu.finish_all();
    let stream = rig.gpu.create_stream();
    rig.gpu.begin_capture(stream);
    (rig, stream)
}

#[test]
fn a_capture_gets_again_what_it_freed_in_a_view() {
    let (rig, stream) = perforated_and_capturing();
    let first = rig.cycle(LIMIT / 2, stream);
    assert_eq!(rig.cycle(LIMIT / 2, stream).start, first.start);
    let halves = [(); 2].map(|()| rig.busy(LIMIT / 4, stream));
    halves.into_iter().for_each(|block| rig.free(block, stream));
    let graph = rig.gpu.end_capture(stream).unwrap();
    rig.pool().trim(0).unwrap();
    assert_eq!(status(rig.request(&Request::new(HOLE, S))), Status::OutOfMemory);
    rig.pool().validate();
    rig.gpu.launch_graph(&graph, stream);
    rig.gpu.destroy_graph(graph);
    rig.gpu.finish_all();
    rig.busy(LIMIT / 2, S);
}

#[test]
fn a_failure_while_mapping_a_view_in_a_capture_leaves_the_graph_its_memory_and_no_more() {
    for call in 0..40 {
        let (rig, stream) = perforated_and_capturing();
        let holes = [(); 4].map(|()| rig.busy(HOLE, stream));
        holes.into_iter().for_each(|block| rig.free(block, stream));
        rig.gpu.fail_call_after(Call::Map, call, Status::Driver);
        assert_eq!(status(rig.request(&Request::new(LIMIT / 2, stream))), Status::Driver);
        assert_eq!(rig.usage().waiting_bytes, 4 * HOLE);
        rig.pool().validate();
        rig.gpu.destroy_graph(rig.gpu.end_capture(stream).unwrap());
    }
}

#[test]
fn views_leave_the_program_half_of_a_capped_address_space() {
    const IS_CAPPED: &str = "GPUARENA_TEST_IS_CAPPED";
    const CAP: usize = 24 * GIB;
    if std::env::var_os(IS_CAPPED).is_some() {
        let rig = Rig::new("limit=1GiB");
        return churn(&rig, &mut fastrand::Rng::with_seed(1), 2000, GIB / 100 * 92, || {
            assert!(rig.usage().view_bytes <= CAP / 2);
        });
    }
    // The cap belongs to the whole process, so the test runs again in one of its own.
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", &format!("ulimit -v {} && exec \"$0\" --exact \"$1\"", CAP / KIB)]).env(IS_CAPPED, "1");
    shell.arg(std::env::current_exe().unwrap()).arg(std::thread::current().name().unwrap());
    let text = String::from_utf8(shell.output().unwrap().stdout).unwrap();
    assert!(text.contains("ok. 1 passed"), "{text}");
}

#[test]
fn a_refusal_in_a_small_pool_with_many_blocks_names_the_large_holder() {
    let rig = small_rig("");
    rig.request(&Request { label: Some("weights"), ..Request::new(200 * MIB, S) }).unwrap();
    (0..10_000).for_each(|_| _ = rig.allocate(512, S));
    let error = rig.request(&Request::new(100 * MIB, S)).unwrap_err().to_string();
    let line = error.lines().find(|line| line.contains("weights")).unwrap_or_default();
    assert!(line.contains("200 MiB") || line.contains("199"), "{error}");
}

#[test]
fn views_are_dropped_after_their_arena_has_passed_to_another_stream() {
    let rig = Rig::new("limit=1GiB,max_arenas=2");
    (0..2).for_each(|_| _ = rig.cycle(MIB, rig.gpu.create_stream()));
    let mut most = 0;
    churn(&rig, &mut fastrand::Rng::with_seed(1), 4000, GIB / 100 * 92, || {
        rig.gpu.finish_all();
        most = most.max(rig.usage().view_bytes);
    });
    assert!((40 * GIB..52 * GIB).contains(&most), "{} GiB", most / GIB);
}

#[test]
fn a_stack_block_avoids_the_view_of_a_popped_one_and_so_can_be_freed_early() {
    let rig = small_rig("");
    for _ in 0..3 {
        rig.pool().push_tag(Tag(1)).unwrap();
        let blocks = [(); 24].map(|()| rig.request(&stacked(HOLE, S)).unwrap());
        blocks.iter().step_by(2).for_each(|&block| rig.free(block, S));
        rig.free(rig.request(&stacked(120 * MIB, S)).unwrap(), S);
        // Only this block is left to the pop.
        rig.request(&stacked(120 * MIB, S)).unwrap();
        blocks.iter().skip(1).step_by(2).for_each(|&block| rig.free(block, S));
        rig.pool().pop_tag(Tag(1)).unwrap();
    }
}

#[test]
fn a_lost_pool_gives_back_its_live_and_kept_views() {
    let gpu = Machine::default();
    let context = gpu.create_context(0);
    gpu.set_context(context);
    let rig = Rig::on(gpu.clone(), &format!("limit={LIMIT}"));
    perforate(&rig, Request::new(1, S), S);
    let live = rig.allocate(LIMIT / 4, S);
    rig.free(rig.allocate(LIMIT / 4, S), S);
    assert_eq!(rig.usage().views, 2);
    gpu.finish_all();
    gpu.destroy_context(context);
    assert_eq!(status(rig.request(&Request::new(LIMIT / 4, S))), Status::ContextLost);
    assert!(rig.pool().abandon_if_lost());
    rig.free(live, S);
    assert_eq!(gpu.used_bytes(0, Location::Device), 0);
}

#[test]
fn a_peer_reaches_a_view() {
    let rig =
        Rig::on(Machine::new(Config { devices: 2, ..Config::default() }), &format!("limit={LIMIT},peers=1"));
    perforate(&rig, Request::new(1, Stream::NONE), S);
    let block = rig.allocate(LIMIT / 2, Stream::NONE);
    assert_eq!(rig.usage().views, 1);
    rig.gpu.set_device(1);
    rig.launch(block, rig.gpu.create_stream());
    rig.gpu.finish_all();
    rig.gpu.set_device(0);
}

#[test]
fn a_large_program_that_repeats_itself_is_tight_with_room_and_warm_at_its_limit() {
    for limit in [80 * GIB, 41 * GIB] {
        let gpu = Machine::new(Config { device_bytes: 128 * GIB, ..Config::default() });
        let rig = Rig::on(gpu, &format!("limit={limit}"));
        let round = || {
            churn(&rig, &mut fastrand::Rng::with_seed(3), 600, 40 * GIB, || {});
            rig.gpu.mapping_calls()
        };
        let (rounds, usage) = ([(); 8].map(|()| round()), rig.usage());
        assert!(rounds[5] == rounds[7], "{rounds:?} {usage:?}");
        assert!(usage.held_bytes < usage.peak_live_bytes / 97 * 100, "{usage:?}");
    }
}

/// The preload aligns large blocks so. Each view ends in the middle of a large page, where the next one must start.
#[test]
fn aligned_views_use_the_rest_of_a_large_page() {
    let rig = Rig::on(
        Machine::new(Config { device_bytes: 140 * GIB, ..Config::default() }),
        "limit=140GiB,headroom=0",
    );
    let request = |size| rig.request(&Request { alignment: PAGE, ..Request::new(size, S) }).ok();
    let fill = |size| std::iter::from_fn(|| request(size)).collect::<Vec<_>>();
    let _odd = rig.allocate(MIB, S);
    fill(100 * MIB).into_iter().step_by(2).for_each(|block| rig.free(block, S));
    assert!(fill(250 * MIB).iter().all(|block| block.start.is_aligned(PAGE)));
    assert!(rig.usage().live_bytes > 140 * GIB / 100 * 99, "{:?}", rig.usage());
}
