//! No block is reused or unmapped while work that was queued before its free can touch it. The simulated
//! machine makes that check; the limits here force the pool to reuse rather than grow.

use crate::rig::*;

#[test]
fn a_stream_reuses_its_own_free_at_once() {
    for rig in Rig::every_kind() {
        let stream = rig.gpu.create_stream();
        assert_eq!(rig.cycle(8 * MIB, stream).start, rig.cycle(8 * MIB, stream).start);
        assert_eq!(rig.gpu.stalls(), 0);
    }
}

#[test]
fn a_reused_handle_is_not_the_stream_that_freed() {
    for rig in Rig::every_kind() {
        for size in [KIB, 8 * MIB, C] {
            let a = rig.gpu.create_stream();
            rig.cycle(size, a);
            rig.gpu.destroy_stream(a);
            let b = rig.gpu.create_stream();
            assert_eq!(a, b);
            rig.cycle(size, b);
            rig.gpu.destroy_stream(b);
        }
    }
}

#[test]
fn a_handle_that_is_registered_again_is_another_stream() {
    for rig in Rig::every_kind() {
        for _ in 0..3 {
            let stream = rig.gpu.create_stream();
            rig.pool().register_stream(stream).unwrap();
            rig.cycle(C, stream);
            rig.pool().unregister_stream(stream).unwrap();
            rig.gpu.destroy_stream(stream);
        }
    }
}

#[test]
fn short_lived_streams_leave_little_behind() {
    for rig in Rig::every_kind() {
        for _ in 0..10_000 {
            let stream = rig.gpu.create_stream();
            rig.cycle(64 * MIB, stream);
            rig.gpu.destroy_stream(stream);
            if rig.gpu.unfinished_work() > 50 {
                rig.gpu.finish_all();
            }
        }
        let usage = rig.usage();
        assert!(usage.peak_held_bytes <= 512 * MIB && usage.arenas <= 128, "{usage:?}");
        assert!(rig.gpu.held().events <= 1024, "{:?}", rig.gpu.held());
        rig.busy(C / 10 * 9, Stream::LEGACY);
    }
}

#[test]
fn a_block_from_the_per_thread_stream_outlives_a_clean_up() {
    for rig in Rig::every_kind() {
        let (block, other) = (rig.busy(C / 2, Stream::PER_THREAD), rig.gpu.create_stream());
        // The last of these fits only once the caches of both streams have been emptied.
        rig.cycle(KIB, Stream::PER_THREAD);
        rig.cycle(C / 4, other);
        rig.cycle(C / 2, rig.gpu.create_stream());
        assert_eq!(status(rig.request(&Request::new(C, Stream::PER_THREAD))), Status::OutOfMemory);
        rig.gpu.order(Stream::PER_THREAD, other);
        rig.free(block, other);
        rig.busy(C, Stream::PER_THREAD);
    }
}

#[test]
fn each_thread_has_its_own_default_stream_until_it_ends() {
    for rig in Rig::every_kind() {
        for _ in 0..20 {
            std::thread::scope(|scope| scope.spawn(|| rig.cycle(C / 2, Stream::PER_THREAD)).join().unwrap());
        }
        assert!(rig.usage().arenas <= 2, "{:?}", rig.usage());
    }
}

#[test]
fn a_free_without_a_stream_covers_every_stream_and_context() {
    for rig in Rig::every_kind() {
        let own = rig.gpu.create_context(0);
        for context in [rig.gpu.primary_context(0), own] {
            rig.gpu.set_context(context);
            let (a, b) = (rig.gpu.create_stream(), rig.gpu.create_stream());
            for size in [KIB, C] {
                let block = rig.allocate(size, Stream::NONE);
                rig.launch(block, a);
                rig.free(block, Stream::NONE);
                rig.cycle(size, b);
            }
        }
        assert_eq!(rig.gpu.current_context(), Some(own));
    }
}

#[test]
fn a_free_that_waits_leaves_no_work_running() {
    let rig = Rig::new("free_waits=true");
    let block = rig.allocate(MIB, Stream::NONE);
    rig.launch(block, rig.gpu.create_stream());
    rig.free(block, Stream::NONE);
    assert_eq!(rig.gpu.unfinished_work(), 0);
    assert_eq!(rig.allocate(MIB, Stream::NONE).start, block.start);
}

#[test]
fn trim_waits_for_the_kernels_on_what_it_unmaps() {
    for rig in Rig::every_kind() {
        let stream = rig.gpu.create_stream();
        for _ in 0..200 {
            rig.cycle(56 * MIB, stream);
            rig.pool().trim(0).unwrap();
            assert_eq!(rig.usage().held_bytes, 0);
        }
    }
}

#[test]
fn one_stream_at_the_limit_waits_for_itself_alone() {
    let rig = Rig::new("");
    let (stream, other) = (rig.gpu.create_stream(), rig.gpu.create_stream());
    let [first, _kept, last] = [C / 4, C / 2, C / 4 - 2 * MIB].map(|size| rig.busy(size, stream));
    rig.busy(2 * MIB, other);
    let _slow = rig.gpu.hold(other);
    rig.free(first, stream);
    rig.free(last, stream);
    rig.busy(C / 2 - 2 * MIB, stream);
    assert_eq!(rig.context_wide_calls(), 0);
}

#[test]
fn a_neighbour_freed_on_another_stream_does_not_unlock_a_block() {
    for rig in Rig::every_kind() {
        let (a, b) = (rig.gpu.create_stream(), rig.gpu.create_stream());
        let (first, second) = (rig.busy(C / 2, a), rig.busy(C / 2, b));
        rig.free(first, a);
        rig.free(second, b);
        rig.busy(C, b);
    }
}

#[test]
fn a_block_in_use_on_a_second_stream_waits_for_it_there() {
    for rig in Rig::every_kind() {
        for (size, registered) in [(KIB, false), (KIB, true), (C, false), (C, true)] {
            let (a, b) = (rig.gpu.create_stream(), rig.gpu.create_stream());
            if registered {
                rig.pool().register_stream(b).unwrap();
            }
            let block = rig.busy(size, a);
            rig.pool().record_stream(block.start, b).unwrap();
            rig.gpu.order(a, b);
            rig.launch(block, b);
            rig.free(block, a);
            rig.cycle(size, a);
        }
    }
}

#[test]
fn a_second_stream_may_be_destroyed_and_its_handle_reused_before_the_free() {
    for rig in Rig::every_kind() {
        let (a, b) = (rig.gpu.create_stream(), rig.gpu.create_stream());
        let block = rig.allocate(C, Stream::NONE);
        rig.pool().register_stream(b).unwrap();
        rig.pool().record_stream(block.start, b).unwrap();
        rig.launch(block, b);
        rig.pool().unregister_stream(b).unwrap();
        rig.gpu.destroy_stream(b);
        rig.pool().register_stream(rig.gpu.create_stream()).unwrap();
        rig.free(block, a);
        rig.cycle(C, a);
    }
}

#[test]
fn a_pinned_block_is_not_handed_out_under_a_pending_copy() {
    for capabilities in [gpuarena::internal::driver::Capabilities::ALL, OLD_DRIVER] {
        let rig = Rig::on(Machine::new(Config { capabilities, ..Config::default() }), "host_limit=8MiB");
        let stream = rig.gpu.create_stream();
        for size in [KIB, 8 * MIB].into_iter().cycle().take(20) {
            let block = rig.request(&pinned(size, stream)).unwrap();
            rig.gpu.touch(block.start, size, block.owner);
            rig.launch(block, stream);
            rig.free(block, stream);
        }
    }
}

#[test]
fn a_stream_that_went_quiet_gives_its_memory_up() {
    for rig in Rig::every_kind() {
        rig.cycle(C / 10 * 6, rig.gpu.create_stream());
        rig.busy(C / 10 * 6, rig.gpu.create_stream());
    }
}

#[test]
fn at_the_limit_another_stream_waits_on_the_gpu_and_not_on_the_host() {
    let rig = Rig::new("");
    let first = rig.cycle(C, rig.gpu.create_stream());
    assert_eq!(rig.busy(C, rig.gpu.create_stream()).start, first.start);
    assert_eq!(rig.gpu.stalls(), 0);
}

#[test]
fn finished_frees_of_another_stream_are_used_before_the_pool_grows() {
    let rig = Rig::new("");
    rig.cycle(GIB, rig.gpu.create_stream());
    rig.gpu.finish_all();
    rig.busy(GIB, rig.gpu.create_stream());
    assert_eq!(rig.usage().held_bytes, GIB);
}

#[test]
fn a_busy_gpu_does_not_hold_up_a_request_that_has_room() {
    let rig = Rig::new("");
    let stream = rig.gpu.create_stream();
    let _slow = rig.gpu.hold(stream);
    rig.cycle(256 * MIB, stream);
    // These cannot all be cut from that block's big pages, and those cannot be swapped under its kernel.
    (0..40).for_each(|_| _ = rig.busy(6 * MIB, stream));
    assert_eq!(rig.gpu.stalls(), 0);
}

#[test]
fn a_host_that_runs_ahead_stays_bounded() {
    for rig in Rig::every_kind() {
        let stream = rig.gpu.create_stream();
        for _ in 0..1000 {
            let block = rig.allocate(10 * MIB, Stream::NONE);
            rig.launch(block, stream);
            rig.free(block, Stream::NONE);
        }
        assert!(rig.usage().peak_held_bytes <= 320 * MIB, "{:?}", rig.usage());
    }
}

#[test]
fn a_request_that_may_not_wait_fails_instead() {
    let rig = Rig::new("");
    let stream = rig.gpu.create_stream();
    rig.pool().set_oom_callback(Some(std::sync::Arc::new(|_| panic!("called back"))));
    rig.cycle(C, stream);
    let request = Request { no_wait: true, ..Request::new(C / 2, Stream::NONE) };
    assert_eq!(status(rig.request(&request)), Status::OutOfMemory);
    assert_eq!(rig.gpu.stalls(), 0);
    rig.gpu.finish_all();
    rig.request(&request).unwrap();
}

#[test]
fn more_streams_than_arenas_take_turns() {
    let rig = Rig::new("max_arenas=2,limit=64MiB");
    let streams: Vec<_> = (0..7).map(|_| rig.gpu.create_stream()).collect();
    rig.pool().register_stream(streams[0]).unwrap();
    streams.iter().cycle().take(200).for_each(|&stream| _ = rig.cycle(10 * MIB, stream));
    assert_eq!(rig.usage().arenas, 2);
}

#[test]
fn a_thousand_streams_in_turn_become_warm_and_share_pages() {
    for (count, registers) in [(129, false), (1024, false), (1024, true)] {
        let rig = Rig::new("");
        let streams: Vec<_> = (0..count).map(|_| rig.gpu.create_stream()).collect();
        streams.iter().filter(|_| registers).for_each(|&stream| rig.pool().register_stream(stream).unwrap());
        let round = || {
            streams.iter().for_each(|&stream| _ = rig.cycle(4 * KIB, stream));
            rig.gpu.finish_all();
            (
                rig.usage().arenas,
                rig.usage().held_bytes,
                rig.gpu.calls(Call::Record),
                rig.context_wide_calls(),
            )
        };
        let [.., settled] = [(); 4].map(|()| round());
        assert_eq!(round(), settled);
        assert_eq!(settled.0, count);
        assert!(settled.1 <= 192 * MIB, "{count} streams hold {} MiB", settled.1 / MIB);
    }
}

#[test]
fn streams_that_never_come_back_add_no_arenas() {
    let rig = Rig::new("");
    for _ in 0..500 {
        let stream = rig.gpu.create_stream();
        rig.cycle(4 * KIB, stream);
        rig.gpu.destroy_stream(stream);
    }
    assert_eq!(rig.usage().arenas, 128);
}
