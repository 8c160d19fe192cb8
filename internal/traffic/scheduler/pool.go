package scheduler

import "hash/maphash"

var hashSeed = maphash.MakeSeed()

// ChainHash extends the hash of a prefix, 0 at the start, by what follows it: a token, or any
// number that stands for a run of tokens. Hashes mean nothing outside this process, so a client
// cannot craft a collision.
func ChainHash(prefix, next uint64) uint64 {
	return maphash.Comparable(hashSeed, [2]uint64{prefix, next})
}

// pool holds the blocks of the KV cache. The free blocks are linked in a ring, in the order in
// which they will be reused. Block 0 is never handed out, and marks where the ring starts. A free
// block keeps its content, and can be shared again, until it is taken for something else.
type pool struct {
	blocks []block
	free   int
	cached map[uint64]int32 // the published blocks, by hash
}

type block struct {
	prev, next int32 // in the ring, while the block is free
	holders    int32
	published  bool
	hash       uint64
}

func newPool(size int) pool {
	blocks := make([]block, size)
	for id := range blocks {
		blocks[id].prev = int32((id + size - 1) % size)
		blocks[id].next = int32((id + 1) % size)
	}
	return pool{blocks: blocks, free: size - 1}
}

// enableCache makes room for the hashes, which a workload without prefixes never needs.
func (p *pool) enableCache() {
	if p.cached == nil {
		p.cached = make(map[uint64]int32, len(p.blocks))
	}
}

// take hands out the block that has been free for longest. There must be one.
func (p *pool) take() int32 {
	id := p.blocks[0].next
	b := &p.blocks[id]
	if b.published {
		b.published = false
		delete(p.cached, b.hash)
	}
	p.hold(id)
	return id
}

// share hands out the cached block that has hash.
func (p *pool) share(hash uint64) int32 {
	id := p.cached[hash]
	p.hold(id)
	return id
}

// hold adds a holder to a block. The first one takes it out of the ring.
func (p *pool) hold(id int32) {
	b := &p.blocks[id]
	b.holders++
	if b.holders == 1 {
		p.blocks[b.prev].next = b.next
		p.blocks[b.next].prev = b.prev
		p.free--
	}
}

// release takes a holder from a block. The last one puts it at the end of the ring.
func (p *pool) release(id int32) {
	b := &p.blocks[id]
	b.holders--
	if b.holders == 0 {
		b.prev = p.blocks[0].prev
		b.next = 0
		p.blocks[b.prev].next = id
		p.blocks[0].prev = id
		p.free++
	}
}

// publish offers a full block to later prompts, unless an equal one is on offer.
func (p *pool) publish(id int32, hash uint64) {
	if _, offered := p.cached[hash]; offered {
		return
	}
	p.cached[hash] = id
	p.blocks[id].published = true
	p.blocks[id].hash = hash
}
