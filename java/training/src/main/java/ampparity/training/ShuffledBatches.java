package ampparity.training;

import java.util.Iterator;
import java.util.NoSuchElementException;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Generator;
import org.bytedeco.pytorch.GeneratorOptional;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorOptions;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.ScalarType;

/**
 * Gives batches without end: each epoch in a new order, with its short last batch.
 *
 * <p>An epoch's order is {@code randperm} from a generator of its own, seeded with {@code seed *
 * 1_000_003 + epoch}. So shuffling never draws from dropout's generator, and one number, the
 * position, says where a run is in the data.
 */
public final class ShuffledBatches implements Iterator<Batch>, AutoCloseable {
  private final Batch data;
  private final long size;
  private final long batchSize;
  private final long seed;
  private long position;
  private long stride = 1;
  private long epoch = -1;
  private Tensor order;

  /** Keeps handles of its own on the data, until it is closed. */
  public ShuffledBatches(Batch data, long batchSize, long seed) {
    size = data.inputs().size(0);
    if (batchSize < 1 || size < 1 || size != data.labels().size(0)) {
      throw new IllegalArgumentException(
          "Batches need a size of 1 or more, some samples, and as many labels as inputs.");
    }
    try (PointerScope scope = new PointerScope()) {
      this.data = new Batch(new Tensor(data.inputs()), new Tensor(data.labels())).retained();
    }
    this.batchSize = batchSize;
    this.seed = seed;
  }

  /**
   * Goes on with the batch at this position, counted from the start of training, and then takes
   * every {@code stride}-th. Rank r of n takes {@code (position + r, n)}.
   */
  public ShuffledBatches from(long position, long stride) {
    if (position < 0 || stride < 1) {
      throw new IllegalArgumentException(
          "The position must be 0 or more, and the stride 1 or more.");
    }
    this.position = position;
    this.stride = stride;
    return this;
  }

  /** Returns how many batches make an epoch. */
  public long perEpoch() {
    return (size + batchSize - 1) / batchSize;
  }

  @Override
  public synchronized boolean hasNext() {
    return !data.inputs().isNull();
  }

  @Override
  public synchronized Batch next() {
    if (!hasNext()) {
      throw new NoSuchElementException("These batches are closed.");
    }
    Batch batch;
    try (PointerScope scope = new PointerScope()) {
      long start = position % perEpoch() * batchSize;
      Tensor rows =
          orderOf(position / perEpoch()).narrow(0, start, Math.min(batchSize, size - start));
      batch =
          new Batch(data.inputs().index_select(0, rows), data.labels().index_select(0, rows))
              .retained();
    }
    position += stride;
    return batch.adopted();
  }

  /** It waits for a batch that another thread, such as a prefetcher's, is making. */
  @Override
  public synchronized void close() {
    data.close();
    dropOrder();
  }

  private Tensor orderOf(long wanted) {
    if (wanted != epoch) {
      dropOrder();
      Generator generator = torch.createCPUGenerator(seed * 1_000_003 + wanted);
      TensorOptions where = data.inputs().options();
      order =
          torch
              .randperm(size, new GeneratorOptional(generator))
              .to(where.device(), ScalarType.Long);
      order.retainReference();
      epoch = wanted;
    }
    return order;
  }

  private void dropOrder() {
    if (order != null) {
      order.close();
    }
  }
}
