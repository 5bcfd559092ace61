//! Queues in which one item can stand in several at once and leave them all in constant time.

const NONE: u32 = u32::MAX;

#[derive(Clone, Copy)]
struct Link {
    list: u32,
    before: u32,
    after: u32,
}

struct Node<T, const N: usize> {
    links: [Link; N],
    item: Option<T>,
}

/// Items, each queued on `N` lists. A list is always used in the same one of the `N` positions.
pub(super) struct Lists<T, const N: usize> {
    nodes: Vec<Node<T, N>>,
    free: Vec<u32>,
    /// The first and last node of each list.
    ends: Vec<[u32; 2]>,
}

impl<T, const N: usize> Lists<T, N> {
    pub(super) fn new(lists: usize) -> Self {
        Lists {
            nodes: Vec::new(),
            free: Vec::new(),
            ends: vec![[NONE; 2]; lists],
        }
    }

    #[inline]
    pub(super) fn is_empty(&self, list: usize) -> bool {
        self.ends[list][0] == NONE
    }

    #[inline]
    pub(super) fn push(&mut self, lists: [usize; N], item: T) -> u32 {
        let id = self.free.pop().unwrap_or(self.nodes.len() as u32);
        let links = std::array::from_fn(|position| {
            let ends = &mut self.ends[lists[position]];
            let before = std::mem::replace(&mut ends[1], id);
            match before {
                NONE => ends[0] = id,
                _ => self.nodes[before as usize].links[position].after = id,
            }
            Link {
                list: lists[position] as u32,
                before,
                after: NONE,
            }
        });
        let node = Node {
            links,
            item: Some(item),
        };
        match self.nodes.get_mut(id as usize) {
            Some(slot) => *slot = node,
            None => self.nodes.push(node),
        }
        id
    }

    /// Takes an item off its lists; it keeps its id until `remove`.
    #[inline]
    pub(super) fn unlink(&mut self, id: u32) {
        for position in 0..N {
            let link = &mut self.nodes[id as usize].links[position];
            let Link {
                list,
                before,
                after,
            } = *link;
            if list == NONE {
                return;
            }
            link.list = NONE;
            match before {
                NONE => self.ends[list as usize][0] = after,
                _ => self.nodes[before as usize].links[position].after = after,
            }
            match after {
                NONE => self.ends[list as usize][1] = before,
                _ => self.nodes[after as usize].links[position].before = before,
            }
        }
    }

    #[inline]
    pub(super) fn remove(&mut self, id: u32) -> T {
        self.unlink(id);
        self.free.push(id);
        self.nodes[id as usize]
            .item
            .take()
            .expect("an id is removed once")
    }

    #[inline]
    pub(super) fn get_mut(&mut self, id: u32) -> &mut T {
        self.nodes[id as usize]
            .item
            .as_mut()
            .expect("the id is in use")
    }

    /// The oldest item of a list that `wanted` accepts.
    #[inline]
    pub(super) fn find(
        &self,
        position: usize,
        list: usize,
        wanted: impl Fn(&T) -> bool,
    ) -> Option<(u32, &T)> {
        let mut id = self.ends[list][0];
        while let Some(node) = self.nodes.get(id as usize) {
            if let Some(item) = node.item.as_ref().filter(|item| wanted(item)) {
                return Some((id, item));
            }
            id = node.links[position].after;
        }
        None
    }

    pub(super) fn items_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.nodes.iter_mut().filter_map(|node| node.item.as_mut())
    }
}
