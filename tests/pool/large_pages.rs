//! Large pages make a quick start, and are split before blocks share many of them.

use crate::rig::*;

const S: Stream = Stream::LEGACY;
const LIMIT: usize = 80 * GIB;

fn large_rig(options: &str) -> Rig {
    let gpu = Machine::new(Config { device_bytes: 2 * LIMIT, ..Config::default() });
    Rig::on(gpu, &format!("limit={LIMIT},{options}"))
}

fn waits(rig: &Rig) -> u64 {
    rig.pool().stats(Location::Device).waits
}

/// Allocates `bytes` in blocks like `request`, and frees every other one under running work. Returns the bytes freed.
fn perforate(rig: &Rig, request: Request, bytes: usize) -> usize {
    let blocks: Vec<_> = (0..bytes / request.size).map(|_| rig.request(&request).unwrap()).collect();
    for &block in blocks.iter().step_by(2) {
        rig.launch(block, S);
        rig.free(block, request.stream);
    }
    blocks.len() / 2 * request.size
}

#[test]
fn blocks_that_are_cut_from_a_freed_large_one_leave_holes_that_serve_a_large_request() {
    for (size, stream) in [(6 * MIB, S), (24 * MIB, S), (6 * MIB, Stream::NONE)] {
        let rig = large_rig("");
        rig.free(rig.allocate(LIMIT - GIB, stream), stream);
        let freed = perforate(&rig, Request::new(size, stream), LIMIT - GIB);
        rig.busy(freed - LIMIT / 32, S);
        rig.pool().validate();
    }
}

#[test]
fn so_do_blocks_that_are_cut_from_a_reserve() {
    let rig = large_rig("reserve=79GiB");
    let freed = perforate(&rig, Request::new(6 * MIB, S), LIMIT - GIB);
    rig.busy(freed - LIMIT / 32, S);
}

#[test]
fn so_do_blocks_in_views() {
    let rig = large_rig("reserve=80GiB");
    let freed = perforate(&rig, Request::new(54 * MIB, S), LIMIT);
    perforate(&rig, Request::new(64 * MIB, S), freed / 4 * 3);
    assert!(rig.usage().views > 300);
    rig.busy(LIMIT - rig.usage().live_bytes - LIMIT / 28, S);
}

/// Frees a block of `LIMIT / 4` under running work, and cuts blocks from it until no more pages may be shared.
fn with_most_shared() -> Rig {
    let rig = large_rig("");
    rig.cycle(LIMIT / 4, S);
    (0..LIMIT / 16 / (10 * MIB)).for_each(|_| _ = rig.allocate(10 * MIB, S));
    assert_eq!((rig.gpu.calls(Call::Unmap), waits(&rig)), (0, 0));
    rig
}

#[test]
fn a_page_is_split_once_and_only_after_the_work_on_it() {
    let rig = with_most_shared();
    let (created, held) = (rig.gpu.calls(Call::CreatePage), rig.usage().held_bytes);
    let block = rig.cycle(3 * MIB, S);
    assert_eq!((rig.gpu.calls(Call::Unmap), rig.gpu.calls(Call::CreatePage) - created), (1, 10));
    assert_eq!((waits(&rig), rig.usage().held_bytes), (1, held));
    assert_eq!(rig.pool().allocate_warm(5 * MIB, S), Some(block.start));
}

#[test]
fn a_stream_that_is_stuck_is_waited_for_once_and_then_shares_its_pages() {
    let rig = with_most_shared();
    let (hold, calls) = (rig.gpu.hold(S), rig.gpu.mapping_calls());
    for _ in 0..100 {
        rig.busy(15 * MIB, S);
        rig.cycle(7 * MIB, S);
    }
    assert_eq!((waits(&rig), rig.gpu.mapping_calls()), (1, calls));
    drop(hold);
}

#[test]
fn a_request_that_may_not_wait_shares_a_page_that_is_still_in_use() {
    let rig = with_most_shared();
    let block = rig.request(&Request { no_wait: true, ..Request::new(3 * MIB, S) }).unwrap();
    assert_eq!((waits(&rig), rig.gpu.calls(Call::Unmap)), (0, 0));
    rig.free(block, S);
    assert_eq!(rig.pool().allocate_warm(5 * MIB, S), Some(block.start));
}

#[test]
fn a_kernel_that_waits_for_the_host_in_every_step_is_seldom_waited_for() {
    let rig = with_most_shared();
    for _ in 0..200 {
        let hold = rig.gpu.hold(S);
        rig.cycle(2 * MIB, S);
        rig.busy(20 * MIB, S);
        drop(hold);
        rig.gpu.finish_all();
    }
    assert!(waits(&rig) <= 12, "{} waits", waits(&rig));
}

#[test]
fn a_loop_that_frees_a_temporary_seldom_drains_its_stream() {
    let rig = large_rig("");
    rig.cycle(LIMIT / 2, S);
    for _ in 0..1500 {
        rig.cycle(50 * MIB, S);
        rig.busy(24 * MIB, S);
    }
    assert!(waits(&rig) < 100, "{} waits", waits(&rig));
}

#[test]
fn a_cached_block_serves_when_the_driver_has_no_memory_for_a_split() {
    let rig = with_most_shared();
    let held = rig.usage().held_bytes;
    rig.gpu.fail_allocations(true);
    rig.busy(3 * MIB, S);
    rig.gpu.fail_allocations(false);
    assert_eq!(rig.usage().held_bytes, held - 20 * MIB);
}

#[test]
fn a_split_under_views_survives_a_failure_at_any_call() {
    const VIEWS: [usize; 3] = [51 * MIB, 131 * MIB, 303 * MIB];
    for (kind, status) in
        [(None, Status::Driver), (None, Status::OutOfMemory), (Some(Call::Unmap), Status::Driver)]
    {
        for passing in 0.. {
            // A request from a kernel gets the largest pages.
            let rig = Rig::new("limit=640MiB,max_page=20MiB");
            let all = Request { for_running_kernel: true, ..Request::new(640 * MIB, Stream::NONE) };
            rig.free(rig.request(&all).unwrap(), S);
            perforate(&rig, Request::new(40 * MIB, S), 640 * MIB);
            let head = rig.busy(7 * MIB, S);
            let use_views = || VIEWS.iter().for_each(|&size| _ = rig.cycle(size, S));
            use_views();
            rig.free(head, S);

            match kind {
                Some(kind) => rig.gpu.fail_call_after(kind, passing, status),
                None => rig.gpu.fail_after(passing, status),
            }
            let small: Vec<_> = (0..28).filter_map(|_| rig.request(&Request::new(9 * MIB, S)).ok()).collect();
            let has_failed = !rig.gpu.cancel_failure();
            rig.pool().validate();
            small.into_iter().for_each(|block| rig.free(block, S));
            use_views();
            rig.pool().trim(0).unwrap();
            use_views();
            rig.pool().validate();
            if !has_failed {
                assert!(passing > 20, "the splits made only {passing} calls");
                break;
            }
        }
    }
}

#[test]
fn a_split_maps_the_new_pages_in_at_most_eight_views() {
    let (rig, mut random) = (large_rig("limit=41GiB"), fastrand::Rng::with_seed(2));
    crate::changing_sizes::churn(&rig, &mut random, 300, 40 * GIB, || {});
    assert!(rig.usage().views > 100);
    // Each small request splits one page, which is unmapped at its own address and in each view.
    let unmaps = (0..5000).map(|_| {
        let before = rig.gpu.calls(Call::Unmap);
        rig.allocate(6 * MIB, Stream::NONE);
        rig.gpu.calls(Call::Unmap) - before
    });
    assert!(matches!(unmaps.max(), Some(..=9)));
}

#[test]
fn a_trim_lets_later_pages_be_shared_again() {
    let rig = large_rig("");
    for _ in 0..2 {
        rig.cycle(LIMIT / 4, S);
        let unmapped = rig.gpu.calls(Call::Unmap);
        let blocks: Vec<_> = (0..LIMIT / 16 / (10 * MIB)).map(|_| rig.allocate(10 * MIB, S)).collect();
        assert_eq!(rig.gpu.calls(Call::Unmap), unmapped);
        blocks.into_iter().for_each(|block| rig.free(block, S));
        rig.pool().trim(0).unwrap();
    }
}

#[test]
fn a_kept_view_serves_again_after_the_pages_under_it_were_split() {
    let rig = large_rig("");
    let blocks: Vec<_> = (0..16).map(|_| rig.allocate(4 * GIB + 7 * MIB, S)).collect();
    blocks.iter().step_by(2).for_each(|&block| rig.free(block, S));
    let first = rig.cycle(30 * GIB + 3 * MIB, S);
    let small: Vec<_> = (0..32 * GIB / (22 * MIB) - 8).map(|_| rig.allocate(22 * MIB, S)).collect();
    small.into_iter().for_each(|block| rig.free(block, S));
    assert!(rig.gpu.calls(Call::Unmap) > 1000, "few pages were split");
    rig.pool().validate();

    let calls = rig.gpu.mapping_calls();
    assert_eq!((rig.cycle(first.size, S).start, rig.gpu.mapping_calls()), (first.start, calls));
    rig.pool().trim(0).unwrap();
    assert!(rig.usage().held_bytes < 32 * GIB + 16 * 20 * MIB, "{:?}", rig.usage());
}
