//! Programs whose sizes keep changing stay within the bounds on views, and become warm once they repeat themselves.

use crate::rig::*;

const S: Stream = Stream::LEGACY;

/// Makes `calls` requests of random sizes, and keeps at most `most_live` bytes live.
pub fn churn(rig: &Rig, random: &mut fastrand::Rng, calls: usize, most_live: usize, mut check: impl FnMut()) {
    let mut live: Vec<Buffer> = Vec::new();
    for _ in 0..calls {
        let size = random.usize(MIB..most_live / 8);
        while live.iter().map(|block| block.size).sum::<usize>() + size > most_live {
            rig.free(live.swap_remove(random.usize(..live.len())), S);
        }
        live.push(rig.busy(size, S));
        (0..random.u8(..3)).for_each(|_| _ = rig.gpu.step(0));
        check();
    }
    live.into_iter().for_each(|block| rig.free(block, S));
}

#[test]
fn a_workload_that_never_repeats_stays_within_the_bounds() {
    let (rig, mut most) = (Rig::new("limit=1GiB"), 0);
    churn(&rig, &mut fastrand::Rng::with_seed(1), 4000, GIB / 100 * 92, || {
        let usage = rig.usage();
        assert!(usage.views <= 1024 && usage.view_bytes <= 64 * GIB, "{usage:?}");
        most = most.max(usage.view_bytes);
    });
    assert!(most > 40 * GIB && rig.gpu.calls(Call::Unmap) > 100, "the bounds were never reached");
    rig.pool().validate();
}

#[test]
fn with_room_a_workload_that_never_repeats_stops_mapping_views() {
    let (rig, mut random) = (Rig::new(""), fastrand::Rng::with_seed(2));
    churn(&rig, &mut random, 5000, GIB, || {});
    let mapped = rig.gpu.calls(Call::Map);
    churn(&rig, &mut random, 5000, GIB, || {});
    assert!(rig.gpu.calls(Call::Map) - mapped < mapped / 4, "{mapped} and {}", rig.gpu.calls(Call::Map));
}

#[test]
fn a_program_that_repeats_itself_at_its_limit_soon_maps_nothing() {
    for seed in 0..10 {
        let rig = Rig::new("limit=1GiB");
        let round = || {
            churn(&rig, &mut fastrand::Rng::with_seed(seed), 200, GIB / 100 * 94, || {});
            rig.gpu.mapping_calls()
        };
        // A round in which the pool grows changes the layout of the next one.
        let rounds = [(); 10].map(|()| round());
        assert!(rig.usage().views > 0 && rounds[5] == rounds[9], "seed {seed}: {rounds:?}");
    }
}

#[test]
fn near_the_bounds_most_new_sizes_extend_a_kept_view() {
    let (rig, mut random) = (Rig::new("limit=1GiB"), fastrand::Rng::with_seed(3));
    let mut pages_for = |calls| {
        let before = rig.gpu.calls(Call::Map);
        churn(&rig, &mut random, calls, GIB / 100 * 92, || rig.gpu.finish_all());
        (rig.gpu.calls(Call::Map) - before) as f64 / calls as f64
    };
    let (at_first, _, later) = (pages_for(500), pages_for(1500), pages_for(1000));
    assert!(later < at_first / 2.0, "{later} pages a request, after {at_first}");
    rig.pool().validate();
}

#[test]
fn a_program_that_starts_to_repeat_a_short_round_maps_nothing_from_the_third() {
    for seed in 0..8 {
        let rig = Rig::new("limit=1GiB");
        let round = |seed, calls| {
            churn(&rig, &mut fastrand::Rng::with_seed(seed), calls, GIB / 100 * 92, || {});
            rig.gpu.mapping_calls()
        };
        round(seed + 100, 1500);
        let rounds = [(); 5].map(|()| round(seed, 200));
        assert!(rounds[1] == rounds[4], "seed {seed}: {rounds:?}");
    }
}

#[test]
fn a_request_that_first_splits_a_large_page_is_no_size_that_comes_again() {
    let gpu = Machine::new(Config { device_bytes: 32 * GIB, ..Config::default() });
    let rig = Rig::on(gpu, "limit=16GiB");
    let calls_for = |seed, calls| {
        let before = rig.gpu.mapping_calls();
        churn(&rig, &mut fastrand::Rng::with_seed(seed), calls, 15 * GIB, || rig.gpu.finish_all());
        rig.gpu.mapping_calls() - before
    };
    let [at_first, _, later] = [1, 2, 3].map(|seed| calls_for(seed, 700));
    assert!(later < at_first / 2, "{later} mapping calls, after {at_first}");
    let repeated = [(); 5].map(|()| calls_for(4, 200));
    assert_eq!(repeated[4], 0, "{repeated:?}");
    rig.pool().validate();
}

#[test]
fn a_long_round_whose_views_fit_in_the_bounds_keeps_them_all() {
    let rig = Rig::new("limit=1GiB");
    let rounds = [(); 2].map(|()| {
        churn(&rig, &mut fastrand::Rng::with_seed(0), 900, GIB / 100 * 92, || {});
        rig.gpu.mapping_calls()
    });
    assert!(rig.usage().view_bytes > 40 * GIB && rounds[0] == rounds[1], "{rounds:?}, {:?}", rig.usage());
}
