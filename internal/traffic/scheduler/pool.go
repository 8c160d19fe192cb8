package scheduler

import "hash/maphash"

var hashSeed = maphash.MakeSeed()

// ChainHash extends the hash of a prefix, 0 at the start, by what follows it: a token, or any
// number that stands for a run of tokens. Hashes mean nothing outside this process, so a client
// cannot craft a collision.
func ChainHash(prefix, next uint64) uint64 {
	return maphash.Comparable(hashSeed, [2]uint64{prefix, next})
}

// pool is the KV cache's blocks. Those that nobody holds form a ring through block 0, in the order
// of reuse. A cached block keeps its content there until it is taken.
type pool struct {
	blocks []block
	free   int
	cached map[uint64]int32
}

type block struct {
	prev, next int32
	holders    int32
	published  bool
	hash       uint64
}

func newPool(size int) pool {
	blocks := make([]block, size)
	for id := range blocks {
		blocks[id].prev, blocks[id].next = int32((id+size-1)%size), int32((id+1)%size)
	}
	return pool{blocks: blocks, free: size - 1}
}

func (p *pool) enableCache() {
	if p.cached == nil {
		p.cached = make(map[uint64]int32, len(p.blocks))
	}
}

// take hands out the block that has been free for longest. There must be one.
func (p *pool) take() int32 {
	id := p.blocks[0].next
	if b := &p.blocks[id]; b.published {
		b.published = false
		delete(p.cached, b.hash)
	}
	return p.hold(id)
}

// share hands out the cached block that has hash.
func (p *pool) share(hash uint64) int32 { return p.hold(p.cached[hash]) }

func (p *pool) hold(id int32) int32 {
	b := &p.blocks[id]
	if b.holders++; b.holders == 1 {
		p.blocks[b.prev].next, p.blocks[b.next].prev = b.next, b.prev
		p.free--
	}
	return id
}

func (p *pool) release(id int32) {
	b := &p.blocks[id]
	if b.holders--; b.holders == 0 {
		b.prev, b.next = p.blocks[0].prev, 0
		p.blocks[b.prev].next, p.blocks[0].prev = id, id
		p.free++
	}
}

// publish offers a full block to later prompts, unless an equal one is on offer.
func (p *pool) publish(id int32, hash uint64) {
	if _, ok := p.cached[hash]; !ok {
		p.cached[hash] = id
		p.blocks[id].published, p.blocks[id].hash = true, hash
	}
}
