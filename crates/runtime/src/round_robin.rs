//! A queue whose namespaces take turns, so that a burst in one does not hold up the others.

use std::collections::{HashMap, VecDeque};

pub struct RoundRobin<T> {
    /// None of them is empty.
    queues: HashMap<String, VecDeque<T>>,
    /// The keys of `queues`, with the one whose turn it is first.
    order: VecDeque<String>,
}

impl<T> RoundRobin<T> {
    pub fn new() -> Self {
        Self { queues: HashMap::new(), order: VecDeque::new() }
    }

    pub fn push(&mut self, namespace: String, item: T) {
        let queue = self.queues.entry(namespace).or_insert_with_key(|namespace| {
            self.order.push_back(namespace.clone());
            VecDeque::new()
        });
        queue.push_back(item);
    }

    pub fn pop(&mut self) -> Option<T> {
        let namespace = self.order.pop_front()?;
        let queue = self.queues.get_mut(&namespace)?;
        let item = queue.pop_front();
        if queue.is_empty() {
            self.queues.remove(&namespace);
        } else {
            self.order.push_back(namespace);
        }
        item
    }
}
