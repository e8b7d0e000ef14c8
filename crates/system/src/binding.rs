//! Choosing a CPU for each rank of a node.

use serde::{Deserialize, Serialize};

use crate::cpus::Cpu;

/// Where a rank can run, and where it would like to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Wish {
    /// At least one CPU.
    pub usable: Vec<Cpu>,
    /// The CPUs near its GPU; empty if it does not matter.
    pub near: Vec<usize>,
}

/// A CPU for each wish: on a core of its own, then near its GPU, then near the first rank, and
/// then away from core 0, which serves the most interrupts.
pub fn choose_cpus(wishes: &[Wish]) -> Vec<Cpu> {
    let mut chosen: Vec<Cpu> = Vec::new();
    for wish in wishes {
        let drawbacks = |cpu: &&Cpu| {
            let first = chosen.first().unwrap_or(cpu);
            (
                chosen.iter().filter(|other| other.id == cpu.id).count(),
                chosen.iter().any(|other| other.core == cpu.core),
                !wish.near.contains(&cpu.id),
                first.socket != cpu.socket,
                first.cache != cpu.cache,
                cpu.core == 0,
                cpu.id,
            )
        };
        let best = *wish.usable.iter().min_by_key(drawbacks).expect("a running process has a CPU");
        chosen.push(best);
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two sockets of four cores, whose threads are numbered side by side.
    fn choose(usable: &[usize], near: [&[usize]; 2]) -> Vec<usize> {
        let cpu = |&id: &usize| Cpu { id, core: id & !1, socket: id / 8, cache: id & !7, cache_bytes: None };
        let wishes = near.map(|near| Wish { usable: usable.iter().map(cpu).collect(), near: near.to_vec() });
        choose_cpus(&wishes).iter().map(|cpu| cpu.id).collect()
    }

    #[test]
    fn ranks_get_distinct_cores_near_their_gpus() {
        let all: Vec<_> = (0..16).collect();
        let (left, right) = all.split_at(8);
        assert_eq!(choose(&all, [&[], &[]]), [2, 4]);
        assert_eq!(choose(&all, [right, right]), [8, 10]);
        assert_eq!(choose(&all, [right, left]), [8, 2]);
        assert_eq!(choose(&all, [right, &[]]), [8, 10]);
    }

    #[test]
    fn a_narrow_mask_is_used_as_well_as_it_can_be() {
        assert_eq!(choose(&[0, 1, 2, 3], [&[], &[]]), [2, 0]);
        assert_eq!(choose(&[2, 8, 9], [&[8, 9], &[8, 9]]), [8, 2]);
        assert_eq!(choose(&[2, 3], [&[], &[]]), [2, 3]);
        assert_eq!(choose(&[5], [&[8], &[8]]), [5, 5]);
    }
}
