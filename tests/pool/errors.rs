//! A failure names its cause, changes nothing, and the next call works.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gpuarena::internal::pool::Pool;

use crate::rig::*;

const S: Stream = Stream::LEGACY;

#[test]
fn a_request_above_the_limit_leaves_the_caches_alone() {
    let rig = Rig::new("");
    rig.cycle(KIB, S);
    let before = (rig.usage(), rig.gpu.mapping_calls());
    for size in [C + 1, 1 << 50, usize::MAX - 1, usize::MAX] {
        let error = rig.request(&Request::new(size, S)).unwrap_err();
        assert!(error.is_out_of_memory() && error.message().contains("4 GiB"), "{error}");
    }
    assert_eq!((rig.usage(), rig.gpu.mapping_calls()), before);
    assert_eq!(rig.pool().stats(Location::Device).failures, 4);
    rig.busy(KIB, S);
}

#[test]
fn a_request_that_cannot_fit_does_not_wait_for_the_gpu() {
    let rig = Rig::new("");
    rig.busy(C / 2, S);
    rig.cycle(C / 4, S);
    assert_eq!(status(rig.request(&Request::new(C / 4 * 3, S))), Status::OutOfMemory);
    assert_eq!(rig.gpu.stalls(), 0);
}

#[test]
fn a_double_free_is_refused_whichever_way_it_comes() {
    let rig = Rig::new("");
    let streams = [S, rig.gpu.create_stream(), Stream::NONE];
    for (size, first, second) in [KIB, 100 * KIB, 5 * MIB].into_iter().flat_map(|size| {
        streams.into_iter().flat_map(move |first| streams.map(|second| (size, first, second)))
    }) {
        let block = rig.allocate(size, Stream::NONE);
        rig.free(block, first);
        assert_eq!(status(rig.try_free(block.start, second)), Status::InvalidPointer);
        assert!(!overlap(rig.allocate(size, first), rig.allocate(size, second)));
    }
}

#[test]
fn foreign_and_interior_pointers_are_refused() {
    let rig = Rig::new("");
    for size in [4 * KIB, 100 * KIB, 50 * MIB] {
        let block = rig.allocate(size, S);
        for address in
            [Address(100), Address(usize::MAX), block.start + 1, block.start + 512, block.start + (size - 1)]
        {
            assert_eq!(status(rig.try_free(address, S)), Status::InvalidPointer);
        }
        assert!(rig.try_free(block.start + 512, S).unwrap_err().message().contains("512 bytes into"));
        let found = rig.pool().block_info(block.start + (size - 1)).unwrap();
        assert_eq!((found.start, found.size), (block.start, size));
        assert_eq!(rig.pool().block_info(block.start + size), None);
        rig.free(block, S);
        assert!(rig.pool().block_info(block.start).is_none() && rig.pool().holds(block.start));
    }
    assert!(!rig.pool().holds(Address(100)));
}

#[test]
fn alignments_are_honoured_or_refused() {
    for rig in Rig::every_kind() {
        for (size, alignment) in [(32, 32), (1, 4096), (100 * KIB, 2 * MIB), (3 * MIB, 2 * MIB), (KIB, GIB)] {
            let block = rig.request(&Request { alignment, ..Request::new(size, S) }).unwrap();
            assert!(block.start.is_aligned(alignment.max(512)));
            rig.launch(block, S);
        }
        for alignment in [3, 1000, 2 * GIB, 1 << 63] {
            assert_eq!(
                status(rig.request(&Request { alignment, ..Request::new(1, S) })),
                Status::InvalidArgument
            );
        }
    }
}

#[test]
fn any_one_driver_call_may_fail() {
    let steps =
        [(KIB, 0), (100 * MIB, 0), (6 * MIB, 1), (120 * MIB, 1), (3 * MIB, 2), (127 * MIB, 2), (KIB, 1)];
    for (pages, failure) in
        ["virtual", "slabs"].into_iter().flat_map(|p| [(p, Status::Driver), (p, Status::OutOfMemory)])
    {
        let mut reported = 0;
        for k in 0.. {
            let rig = Rig::new(&format!("limit=128MiB,pages={pages}"));
            let streams = [rig.gpu.create_stream(), rig.gpu.create_stream(), Stream::NONE];
            rig.gpu.fail_after(k, failure);
            for (size, stream) in steps.map(|(size, stream)| (size, streams[stream])) {
                let request = Request::new(size, stream);
                let block = rig.request(&request).or_else(|error| {
                    assert!(
                        [failure, Status::Driver].contains(&error.status()),
                        "{pages}, call {k}: {error}"
                    );
                    assert_eq!(rig.usage().live_bytes, 0);
                    reported += 1;
                    rig.request(&request)
                });
                let block = block.unwrap_or_else(|error| panic!("{pages}, call {k}: {error}"));
                rig.launch(block, if stream == Stream::NONE { streams[0] } else { stream });
                assert_eq!(rig.usage().live_bytes, size);
                rig.try_free(block.start, stream).or_else(|_| rig.try_free(block.start, stream)).unwrap();
            }
            rig.pool().trim(0).or_else(|_| rig.pool().trim(0)).unwrap();
            assert_eq!(
                (rig.usage().held_bytes, rig.gpu.used_bytes(0, Location::Device)),
                (0, 0),
                "{pages}, call {k}"
            );
            if rig.gpu.cancel_failure() {
                assert!(k > 20 && reported > 0, "{pages}: {reported} errors from {k} calls");
                break;
            }
        }
    }
}

#[test]
fn the_callback_may_free_and_allocate_and_ask_for_another_try() {
    let gpu = Machine::default();
    let pool = Arc::new(Pool::new(gpu.driver(0), Options::parse("limit=64MiB").unwrap()).unwrap());
    let whole = Request::new(64 * MIB, S);
    let (hoard, calls) = (pool.allocate(&whole).unwrap(), Arc::new(AtomicUsize::new(0)));
    let (inner, counted) = (Arc::downgrade(&pool), calls.clone());
    pool.set_oom_callback(Some(Arc::new(move |size| {
        let pool = inner.upgrade().unwrap();
        assert_eq!(status(pool.allocate(&Request::new(size, S))), Status::OutOfMemory);
        counted.fetch_add(1, Relaxed) == 0 && pool.deallocate(hoard, S).is_ok()
    })));
    pool.allocate(&whole).unwrap();
    assert_eq!(status(pool.allocate(&whole)), Status::OutOfMemory);
    assert_eq!(calls.load(Relaxed), 2);
}

#[test]
fn a_lost_context_gives_its_pages_back() {
    let gpu = Machine::new(Config { device_bytes: C, ..Config::default() });
    let mut pools = Vec::new();
    for _ in 0..10 {
        let context = gpu.create_context(0);
        gpu.set_context(context);
        let pool = Pool::new(gpu.driver(0), Options::default()).unwrap();
        let block = pool.allocate(&Request::new(C / 10 * 6, S)).unwrap();
        gpu.destroy_context(context);
        assert_eq!(status(pool.allocate(&Request::new(MIB, S))), Status::ContextLost);
        assert!(pool.abandon_if_lost());
        pool.deallocate(block, S).unwrap();
        pools.push(pool);
    }
    pools.clear();
    gpu.assert_no_leaks();
}

#[test]
fn destroying_a_lost_pool_leaves_the_current_context_alone() {
    let gpu = Machine::default();
    let context = gpu.create_context(0);
    gpu.set_context(context);
    let pool = Pool::new(gpu.driver(0), Options::default()).unwrap();
    pool.allocate(&Request::new(MIB, S)).unwrap();
    gpu.destroy_context(context);
    gpu.set_context(gpu.create_context(0));
    let adoptions = gpu.calls(Call::AdoptCurrentContext);
    pool.quiesce().unwrap();
    assert_eq!(gpu.calls(Call::AdoptCurrentContext), adoptions);
    drop(pool);
    gpu.assert_no_leaks();
}

#[test]
fn registration_refuses_what_cannot_keep_its_promise() {
    let rig = Rig::new("");
    let stream = rig.gpu.create_stream();
    for handle in [Stream::NONE, Stream::PER_THREAD] {
        assert_eq!(status(rig.pool().register_stream(handle)), Status::InvalidArgument);
    }
    assert_eq!(status(rig.pool().unregister_stream(stream)), Status::InvalidArgument);
    assert_eq!(status(rig.pool().set_stream_capturing(stream, true)), Status::InvalidArgument);
    rig.gpu.begin_capture(stream);
    assert_eq!(status(rig.pool().register_stream(stream)), Status::Capturing);
    rig.gpu.destroy_graph(rig.gpu.end_capture(stream).unwrap());
}

#[test]
fn a_refusal_among_many_blocks_estimates_the_holders() {
    for pages in ["virtual", "slabs"] {
        let rig = Rig::new(&format!("limit=1GiB,pages={pages}"));
        let take =
            |label, size| rig.request(&Request { label: Some(label), ..Request::new(size, Stream::LEGACY) });
        take("weights", 512 * MIB).unwrap();
        (0..65_536).for_each(|_| _ = take("cells", 4 * KIB).unwrap());
        let refusal = take("last", GIB).unwrap_err();
        let estimate = |label| {
            let rest = refusal.message().split_once(&format!("\"{label}\" about ")).unwrap().1;
            rest.split_once(" MiB").unwrap().0.parse::<f64>().unwrap()
        };
        assert!(
            (estimate("weights") - 512.0).abs() < 2.0 && (estimate("cells") - 256.0).abs() < 2.0,
            "{refusal}"
        );
    }
}

#[test]
fn a_refusal_for_want_of_whole_pages_names_that_cause() {
    for seed in 0..20 {
        let (rig, mut random) = (Rig::new("limit=256MiB"), fastrand::Rng::with_seed(seed));
        let mut live: Vec<Buffer> = Vec::new();
        let error = loop {
            let size = random.usize(MIB..8 * MIB);
            while rig.usage().live_bytes + size > 240 * MIB {
                rig.free(live.swap_remove(random.usize(..live.len())), S);
            }
            match rig.request(&Request::new(size, S)) {
                Ok(block) => live.push(block),
                Err(error) => break error,
            }
        };
        let message = error.message();
        assert!(message.contains("rest of their pages") && !message.contains("other threads"), "{message}");
    }
}
