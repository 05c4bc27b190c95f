package ampparity.training;

import java.lang.System.Logger.Level;
import java.lang.ref.Reference;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.TreeMap;
import java.util.UUID;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.javacpp.SizeTPointer;
import org.bytedeco.javacpp.chrono.Milliseconds;
import org.bytedeco.pytorch.BackendOptional;
import org.bytedeco.pytorch.FileStore;
import org.bytedeco.pytorch.LoggerOptional;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.NoGradGuard;
import org.bytedeco.pytorch.PrefixStore;
import org.bytedeco.pytorch.ProcessGroup;
import org.bytedeco.pytorch.ProcessGroup.BackendType;
import org.bytedeco.pytorch.ProcessGroupGloo;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Store;
import org.bytedeco.pytorch.TCPStore;
import org.bytedeco.pytorch.TCPStoreOptions;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.ScalarType;

/**
 * This is one rank of a data-parallel run, on libtorch's Gloo process group. It gives the bits of
 * torch's {@code DistributedDataParallel} with {@code find_unused_parameters=True}, and Python
 * ranks that use that on {@code init_process_group("gloo")} can be among the others.
 *
 * <p>In each step, call {@link #synchronize} before the forward pass, and {@link #averageGradients}
 * before the scaler sees the gradients. An overflow on any rank then reaches all, so they agree on
 * every skip and every scale.
 */
public final class DataParallel implements AutoCloseable {
  private static final ThreadLocal<DataParallel> JOINED = new ThreadLocal<>();
  private static final long BROADCAST_BYTES = 250L << 20; // as in DDP
  private static final String ADVICE = "Call ranks.synchronize(model) at the start of each step";

  private final int rank;
  private final int size;
  private final ProcessGroupGloo gloo;
  private final ProcessGroup group;
  // None keeps the one inside it alive, and rank 0's serves the ranks that are still connecting.
  private final List<Store> stores;
  private final SharedParameters shared = new SharedParameters();
  private boolean needsWarning = true;

  private DataParallel(
      int rank, int size, ProcessGroupGloo gloo, ProcessGroup group, List<Store> stores) {
    this.rank = rank;
    this.size = size;
    this.gloo = gloo;
    this.group = group;
    this.stores = stores;
  }

  /**
   * Joins the run that {@code torchrun}'s variables describe: RANK, WORLD_SIZE, MASTER_ADDR and
   * MASTER_PORT, and GLOO_SOCKET_IFNAME if it is set. Without WORLD_SIZE, this is the only rank.
   *
   * <p>With AMP_PARITY_STORE, the ranks meet in that new file in the place of a TCP store, which
   * would listen on every interface.
   *
   * @param environment usually {@code System.getenv()}
   * @param timeout how long to wait for the others, now and in each exchange
   */
  public static DataParallel join(Map<String, String> environment, Duration timeout) {
    int size =
        environment.containsKey("WORLD_SIZE") ? number(environment, "WORLD_SIZE", 1, 65536) : 1;
    if (size == 1) {
      return new DataParallel(0, 1, null, null, List.of());
    }
    int rank = number(environment, "RANK", 0, size - 1);
    String file = environment.get("AMP_PARITY_STORE");
    int port = file == null ? number(environment, "MASTER_PORT", 1, 65535) : 0;
    String host = file == null ? text(environment, "MASTER_ADDR") : null;
    try (PointerScope scope = new PointerScope()) {
      Milliseconds patience = new Milliseconds(timeout.toMillis());
      Store store;
      if (file == null) {
        boolean agentServes = "True".equals(environment.get("TORCHELASTIC_USE_AGENT_STORE"));
        TCPStoreOptions meeting = new TCPStoreOptions().port((short) port).timeout(patience);
        meeting.isServer(rank == 0 && !agentServes).useLibUV(false);
        store = new TCPStore(host, meeting.numWorkers(new SizeTPointer(1).put(size)));
      } else {
        store = new FileStore(new BytePointer(file, StandardCharsets.UTF_8), size);
        store.setTimeout(patience);
      }
      List<Store> stores = new ArrayList<>(List.of(store));
      // As Python's default group, which has the first only if it has made the store itself.
      for (String prefix : List.of("default_pg", "0/", "cpu/").subList(file == null ? 0 : 1, 3)) {
        store = new PrefixStore(prefix, store);
        stores.add(0, store);
      }
      ProcessGroupGloo.Options options = ProcessGroupGloo.Options.create(patience);
      String nics = environment.getOrDefault("GLOO_SOCKET_IFNAME", "");
      if (nics.length() <= 1) { // as in Python
        options.devices().push_back(ProcessGroupGloo.createDefaultDevice());
      } else {
        for (String nic : nics.split(",", 0)) {
          options.devices().push_back(ProcessGroupGloo.createDeviceForInterface(nic));
        }
      }
      ProcessGroupGloo gloo = new ProcessGroupGloo(store, rank, size, options).retainReference();
      ProcessGroup group = new ProcessGroup(rank, size).retainReference();
      group.setDefaultBackend(BackendType.GLOO);
      for (DeviceType device : List.of(DeviceType.CPU, DeviceType.CUDA)) {
        group.setBackend(device, BackendType.GLOO, new BackendOptional(gloo));
      }
      stores.forEach(Store::retainReference);
      JOINED.set(new DataParallel(rank, size, gloo, group, stores));
      return JOINED.get();
    } catch (RuntimeException e) {
      throw failure(
          rank,
          "could not join the others at " + (file == null ? host + ":" + port : file),
          "Start all " + size + " ranks",
          e);
    }
  }

  /** Returns the open group of more than one rank that this thread has joined. */
  static Optional<DataParallel> joined() {
    return Optional.ofNullable(JOINED.get()).filter(ranks -> !ranks.group.isNull());
  }

  /** Ranks are counted from 0. */
  public int rank() {
    return rank;
  }

  /** Returns how many ranks there are. */
  public int size() {
    return size;
  }

  /**
   * Gives this rank the buffers of rank 0, such as the statistics of batch norm. The first call for
   * a model also gives it the parameters of rank 0. Call it at the start of each step.
   *
   * @throws IllegalStateException if the ranks' models differ in shape, or a rank is lost
   */
  public void synchronize(Module model) {
    if (size == 1) {
      return;
    }
    requireOpen();
    try (PointerScope scope = new PointerScope()) {
      List<Tensor> parameters = NamedTensors.distinct(model.parameters());
      // An exported model has the further names of a tied parameter among its buffers.
      TensorVector listed = vectorOf(parameters);
      Arrays.stream(model.buffers().get()).forEach(listed::push_back);
      List<Tensor> all = NamedTensors.distinct(listed);
      List<Tensor> buffers = all.subList(parameters.size(), all.size());
      if (!shared.unknownOf(parameters).isEmpty()) {
        requireTheSameShapes(trainable(parameters));
        broadcast(all);
        shared.add(parameters);
      }
      if (!buffers.isEmpty()) { // also in the first call, since a Python rank's forward expects it
        broadcast(buffers);
        shared.noteEqualBuffers(parameters);
      }
      needsWarning = false;
    } finally {
      Reference.reachabilityFence(model);
    }
  }

  /**
   * Replaces each gradient by its average over the ranks. A rank that has none for a parameter
   * counts as zero, and a parameter that no rank has used stays without one.
   *
   * @throws IllegalStateException if the ranks would part for want of {@link #synchronize}, or if a
   *     rank has died or is silent for the timeout
   */
  public void averageGradients(TensorVector parameters) {
    if (size == 1) {
      return;
    }
    requireOpen();
    try (PointerScope scope = new PointerScope();
        NoGradGuard noGrad = new NoGradGuard()) {
      List<Tensor> given = NamedTensors.distinct(parameters);
      requireEqual(shared.unknownOf(given));
      List<Tensor> trained = shared.inOrder(trainable(given));
      if (shared.haveStaleBuffers(trained)) {
        throw new IllegalStateException(
            "The ranks' buffers were not exchanged in this step. " + ADVICE + ".");
      }
      if (!trained.isEmpty()) {
        exchange(() -> Buckets.average(gloo, trained, shared::hasSparseGradients));
        shared.noteAveraged(trained);
      }
    } finally {
      Reference.reachabilityFence(parameters);
    }
  }

  /** Returns what each rank but the first has in this tensor's place. A scope is open. */
  Map<Integer, Tensor> ofTheOthers(Tensor own) {
    Map<Integer, Tensor> others = new TreeMap<>();
    if (size == 1) {
      return others;
    }
    // A sum of bytes, all but one of them zero, as python_ref/checkpoint/_ranks.py has it.
    Tensor bytes = own.detach().cpu().flatten().contiguous().view(ScalarType.Byte);
    Tensor rows = torch.zeros(new long[] {size, bytes.numel()}, bytes.options());
    rows.select(0, rank).copy_(bytes);
    exchange(() -> gloo.allreduce(new TensorVector(rows))._wait());
    for (int other = 1; other < size; other++) {
      Tensor flat = rows.select(0, other).view(own.scalar_type());
      others.put(other, flat.view_as(own));
    }
    return others;
  }

  /** Tells whether any rank says so. A scope is open. */
  boolean anySays(boolean own) {
    if (size == 1) {
      return own;
    }
    Tensor votes = Tensor.create(new long[] {own ? 1 : 0}, 1);
    exchange(() -> gloo.allreduce(new TensorVector(votes))._wait());
    return votes.item_long() > 0;
  }

  @Override
  public void close() {
    if (equals(JOINED.get())) {
      JOINED.remove();
    }
    if (group != null) {
      shared.close();
      group.close();
      gloo.close();
      stores.forEach(Store::close);
    }
  }

  private void requireOpen() {
    if (group.isNull()) {
      throw new IllegalStateException("This rank is closed. Close it after the last step.");
    }
  }

  private void requireTheSameShapes(List<Tensor> parameters) {
    if (parameters.isEmpty()) {
      return;
    }
    try {
      torch.verify_params_across_processes(group, vectorOf(parameters), new LoggerOptional());
    } catch (RuntimeException e) {
      throw failure(
          rank,
          "could not match its model with the others'",
          "Build the same model on every rank, and freeze the same parameters",
          e);
    }
  }

  /**
   * This is for parameters that {@link #synchronize} has not seen. All ranks come to the same end.
   */
  private void requireEqual(List<Tensor> parameters) {
    if (parameters.isEmpty()) {
      return;
    }
    long own = fingerprintOf(parameters);
    long[] row = new long[size];
    row[rank] = own;
    Tensor marks = Tensor.create(row, size);
    exchange(() -> gloo.allreduce(new TensorVector(marks))._wait());
    if (!marks.eq(new Scalar(own)).all().item_bool()) {
      throw new IllegalStateException(
          "The ranks have different weights, and would never agree. " + ADVICE + ".");
    }
    shared.add(parameters);
    if (needsWarning) { // parameters do not tell whether their model has buffers
      needsWarning = false;
      System.getLogger(DataParallel.class.getName())
          .log(
              Level.WARNING,
              "Each rank keeps buffers of its own, if there are any. " + ADVICE + ".");
    }
  }

  private void broadcast(List<Tensor> tensors) {
    TensorVector detached = vectorOf(tensors.stream().map(Tensor::detach).toList());
    exchange(() -> torch.broadcast_coalesced(group, detached, BROADCAST_BYTES));
  }

  private void exchange(Runnable collective) {
    try {
      collective.run();
    } catch (RuntimeException e) {
      throw failure(rank, "lost another rank", "Restart all ranks from the last checkpoint", e);
    }
  }

  /** What decides the layout of a bucket counts too. */
  private static long fingerprintOf(List<Tensor> parameters) {
    StringBuilder described = new StringBuilder();
    for (Tensor parameter : parameters) {
      Summary summary = Summary.of(parameter);
      String strides = Arrays.toString(parameter.strides().vec().get());
      described.append(
          List.of(summary.digest(), summary.shape(), strides, parameter.requires_grad()));
    }
    byte[] bytes = described.toString().getBytes(StandardCharsets.UTF_8);
    return UUID.nameUUIDFromBytes(bytes).getLeastSignificantBits();
  }

  private static List<Tensor> trainable(List<Tensor> parameters) {
    return parameters.stream().filter(Tensor::requires_grad).toList();
  }

  private static TensorVector vectorOf(List<Tensor> tensors) {
    return new TensorVector(tensors.toArray(Tensor[]::new));
  }

  private static IllegalStateException failure(int rank, String what, String fix, Exception cause) {
    String reason = String.valueOf(cause.getMessage()).lines().findFirst().orElse("");
    return new IllegalStateException(
        "Rank " + rank + " " + what + ". " + fix + ". (" + reason + ")", cause);
  }

  private static String text(Map<String, String> environment, String name) {
    String value = environment.getOrDefault(name, "").strip();
    if (value.isEmpty()) {
      throw new IllegalArgumentException(name + " is not set. Set it, or launch with torchrun.");
    }
    return value;
  }

  private static int number(Map<String, String> environment, String name, int least, int most) {
    String value = text(environment, name);
    int number = value.matches("\\d{1,6}") ? Integer.parseInt(value) : -1;
    if (number < least || number > most) {
      throw new IllegalArgumentException(
          name + " must be from " + least + " to " + most + ", not " + value);
    }
    return number;
  }
}
