//! What `scripts/fuzz` runs. Each target takes any bytes, and panics if the product does something wrong with them.
//!
//! Built without `cargo fuzz`, a target's program runs the target on the files that it is given.

mod control;
mod edit;
mod fabric;
mod frames;
mod import;
mod router;
mod samples;
mod scenario;

use std::path::Path;
use std::{env, fs};

/// One fuzz target.
#[derive(Clone, Copy)]
pub struct Target {
    name: &'static str,
    play: fn(&[u8]),
    seeds: fn() -> Vec<Vec<u8>>,
}

macro_rules! targets {
    ($($name:ident),*) => { [$(Target { name: stringify!($name), play: $name::play, seeds: $name::seeds }),*] };
}
const TARGETS: [Target; 6] = targets!(frames, router, fabric, control, scenario, import);

impl Target {
    /// Returns the target with this `name`.
    pub fn named(name: &str) -> Self {
        TARGETS.into_iter().find(|target| target.name == name).unwrap()
    }

    /// Tries one input.
    pub fn play(self, input: &[u8]) {
        (self.play)(input);
    }

    /// Writes the target's seeds into its corpus. The seeds are made afresh, and so follow any change of a format.
    pub fn sow(self) {
        let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(self.name);
        fs::create_dir_all(&corpus).unwrap();
        for (number, seed) in (self.seeds)().iter().enumerate() {
            fs::write(corpus.join(format!("seed-{number}")), seed).unwrap();
        }
    }

    /// Tries the files that the command line names.
    pub fn replay(self) {
        env::args_os().skip(1).for_each(|file| self.play(&fs::read(file).unwrap()));
    }
}

/// Defines the program of the target with this name.
#[macro_export]
macro_rules! target {
    ($name:literal) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(init: $crate::Target::named($name).sow(), |input: &[u8]| {
            $crate::Target::named($name).play(input)
        });

        #[cfg(not(fuzzing))]
        fn main() {
            $crate::Target::named($name).replay();
        }
    };
}

/// Returns seeds for a target that reads its input as choices. The first choice is a number below `kinds`.
fn any_choices(kinds: u8, len: usize) -> Vec<Vec<u8>> {
    let seed = |number: u8| {
        let mut rng = xorfabric_proto::random::Rng::new(1, "choices", number.into());
        [number % kinds].into_iter().chain((0..len).map(|_| rng.below(256) as u8)).collect()
    };
    (0..4 * kinds).map(seed).collect()
}

#[cfg(test)]
mod tests {
    use xorfabric_proto::random::Rng;

    use super::*;

    /// Returns the target's seeds, the inputs that once broke it, and `XORFABRIC_CASES` seeds with a few bytes changed.
    fn inputs(target: Target) -> Vec<Vec<u8>> {
        let (mut inputs, mut rng) = ((target.seeds)(), Rng::new(1, target.name, 0));
        let seeds = inputs.len() as u64;
        for _ in 0..env::var("XORFABRIC_CASES").map_or(100, |count| count.parse().unwrap()) {
            let mut input = inputs[rng.below(seeds) as usize].clone();
            for _ in 0..=rng.below(6) {
                let at = rng.below(input.len() as u64) as usize;
                input[at] = if input[at].is_ascii_digit() {
                    b'0' + rng.below(10) as u8
                } else {
                    rng.below(256) as u8
                };
            }
            inputs.push(input);
        }
        let kept = fs::read_dir(Path::new("regressions").join(target.name)).into_iter().flatten();
        inputs.extend(kept.map(|file| fs::read(file.unwrap().path()).unwrap()));
        inputs
    }

    macro_rules! tests {
        ($($name:ident),*) => {$(
            #[test]
            fn $name() {
                let target = Target::named(stringify!($name));
                let breaks = |input: &Vec<u8>| std::panic::catch_unwind(|| target.play(input)).is_err();
                let broken = Vec::from_iter(inputs(target).into_iter().filter(breaks));
                assert!(broken.is_empty(), "{} inputs break it; the first is {:02x?}", broken.len(), broken[0]);
            }
        )*};
    }
    tests!(frames, router, fabric, control, scenario, import);
}
