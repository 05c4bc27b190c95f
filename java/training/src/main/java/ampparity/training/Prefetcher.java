package ampparity.training;

import java.util.Iterator;
import java.util.NoSuchElementException;
import java.util.concurrent.ArrayBlockingQueue;
import java.util.concurrent.BlockingQueue;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Device;
import org.bytedeco.pytorch.MemoryFormatOptional;
import org.bytedeco.pytorch.OptionalStreamGuard;
import org.bytedeco.pytorch.Stream;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.DeviceType;

/**
 * Prepares the next batches on a thread of its own, in order, and moves them to the device on a
 * side stream. What the source throws is thrown by {@link #next}, after the batches that came
 * before it. It is for one consuming thread.
 */
public final class Prefetcher implements Iterator<Batch>, AutoCloseable {
  /** This is a batch, or the end: with a failure, or without. */
  private record Item(Batch batch, Throwable failure) {}

  private static final Item END = new Item(null, null);

  private final BlockingQueue<Item> ready;
  private final Thread producer;
  private volatile boolean closed;
  private Item head;

  /**
   * Starts at once.
   *
   * @param source is called inside a scope, on the other thread; it must not draw from the default
   *     random generator if the run is to be repeatable
   * @param device where the model is
   * @param capacity how many batches may wait
   */
  public Prefetcher(Iterator<Batch> source, Device device, int capacity) {
    if (capacity < 1) {
      throw new IllegalArgumentException("The capacity must be 1 or more, not " + capacity);
    }
    ready = new ArrayBlockingQueue<>(capacity);
    DeviceType type = device.type().intern();
    byte index = device.index();
    producer = new Thread(() -> produce(source, type, index), "prefetcher");
    producer.setDaemon(true);
    producer.start();
  }

  @Override
  public boolean hasNext() {
    if (head == null) {
      try {
        head = ready.take();
      } catch (InterruptedException e) {
        Thread.currentThread().interrupt();
        throw new IllegalStateException("Interrupted while waiting for a batch.", e);
      }
    }
    return !head.equals(END);
  }

  @Override
  public Batch next() {
    if (!hasNext()) {
      throw new NoSuchElementException("There are no more batches.");
    }
    Item item = head;
    head = item.failure() == null ? null : END;
    if (item.failure() instanceof Error error) {
      throw error;
    }
    if (item.failure() != null) {
      throw (RuntimeException) item.failure();
    }
    if (item.batch().inputs().is_cuda()) {
      markInUse(item.batch());
    }
    return item.batch().adopted();
  }

  /** Stops the thread, and frees the batches that were not taken. The source stays open. */
  @Override
  public void close() {
    closed = true;
    producer.interrupt();
    boolean interrupted = false;
    while (producer.isAlive()) {
      try {
        producer.join();
      } catch (InterruptedException e) {
        interrupted = true; // the source may be freed next, so the thread must be gone first
      }
    }
    for (Item item = head != null ? head : ready.poll(); item != null; item = ready.poll()) {
      if (item.batch() != null) {
        item.batch().close();
      }
    }
    head = END;
    if (interrupted) {
      Thread.currentThread().interrupt();
    }
  }

  private void produce(Iterator<Batch> source, DeviceType type, byte index) {
    Item last = END;
    try (PointerScope scope = new PointerScope()) {
      Device device = new Device(type, index);
      Stream side = torch.getDeviceGuardImpl(type).getNewStream(device);
      while (!closed) {
        Batch batch = load(source, device, side);
        if (batch == null || !deliver(new Item(batch, null))) {
          break;
        }
      }
    } catch (RuntimeException | Error failure) {
      last = new Item(null, failure);
    }
    deliver(last);
  }

  private static Batch load(Iterator<Batch> source, Device device, Stream side) {
    try (PointerScope scope = new PointerScope()) {
      if (!source.hasNext()) {
        return null;
      }
      Batch loaded = source.next();
      try (OptionalStreamGuard onSideStream = new OptionalStreamGuard(side)) {
        Batch moved = new Batch(move(loaded.inputs(), device), move(loaded.labels(), device));
        side.synchronize(); // this thread waits for the copy, so that the consumer need not
        return moved.retained();
      }
    }
  }

  private static Tensor move(Tensor tensor, Device device) {
    Tensor staged = device.is_cuda() && tensor.is_cpu() ? tensor.pin_memory() : tensor;
    return staged.to(device, tensor.scalar_type(), true, false, new MemoryFormatOptional());
  }

  private boolean deliver(Item item) {
    while (!closed) {
      try {
        ready.put(item);
        return true;
      } catch (InterruptedException e) {
        // Only close() may stop the delivery.
      }
    }
    if (item.batch() != null) {
      item.batch().close();
    }
    return false;
  }

  /**
   * Without this, the allocator could hand the memory back to the side stream while it is being
   * read.
   */
  private static void markInUse(Batch batch) {
    try (PointerScope scope = new PointerScope()) {
      Stream current = torch.getDeviceGuardImpl(DeviceType.CUDA).getStream(batch.inputs().device());
      batch.inputs().record_stream(current);
      batch.labels().record_stream(current);
    }
  }
}
