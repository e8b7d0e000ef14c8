//! The node of each rank. Every rank gets the whole table, so it holds each node only once.

use std::collections::HashMap;

use ferrybench_system::NodeIdentity;
use serde::{Deserialize, Serialize};

/// The distinct nodes of a group, and for each rank the index of its node.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct NodeTable {
    distinct: Vec<NodeIdentity>,
    of_rank: Vec<usize>,
}

impl NodeTable {
    /// Builds the table from the node of each rank, in rank order.
    pub(crate) fn new(nodes: Vec<NodeIdentity>) -> Self {
        let (mut indices, mut distinct) = (HashMap::new(), Vec::new());
        let index = |node| {
            *indices.entry(node).or_insert_with_key(|node: &NodeIdentity| {
                distinct.push(node.clone());
                distinct.len() - 1
            })
        };
        let of_rank = nodes.into_iter().map(index).collect();
        Self { distinct, of_rank }
    }

    /// Returns whether a table that another rank has sent gives a node for each of `size` ranks.
    pub(super) fn is_valid(&self, size: usize) -> bool {
        self.of_rank.len() == size && self.of_rank.iter().all(|&index| index < self.distinct.len())
    }

    pub(super) fn of(&self, rank: usize) -> &NodeIdentity {
        &self.distinct[self.of_rank[rank]]
    }

    /// Groups the ranks by node. `matches` decides whether two nodes count as the same, and compares each node with
    /// that of the first member of each set.
    pub(super) fn partition(&self, matches: impl Fn(&NodeIdentity, &NodeIdentity) -> bool) -> Vec<Vec<usize>> {
        let (mut sets, mut set_of_node) = (Vec::<Vec<usize>>::new(), vec![None; self.distinct.len()]);
        for (rank, &node) in self.of_rank.iter().enumerate() {
            let set = *set_of_node[node].get_or_insert_with(|| {
                sets.iter().position(|ranks| matches(self.of(ranks[0]), self.of(rank))).unwrap_or(sets.len())
            });
            sets.resize_with(sets.len().max(set + 1), Vec::new);
            sets[set].push(rank);
        }
        sets
    }
}
