package ampparity.training;

import java.lang.ref.Reference;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.TreeMap;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.javacpp.SizeTPointer;
import org.bytedeco.javacpp.chrono.Milliseconds;
import org.bytedeco.pytorch.FileStore;
import org.bytedeco.pytorch.NoGradGuard;
import org.bytedeco.pytorch.PrefixStore;
import org.bytedeco.pytorch.ProcessGroupGloo;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Store;
import org.bytedeco.pytorch.TCPStore;
import org.bytedeco.pytorch.TCPStoreOptions;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.Work;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.ScalarType;

/**
 * One rank of a data-parallel run, on libtorch's Gloo process group. Python ranks that call {@code
 * init_process_group("gloo")} can be among the others.
 *
 * <p>Average the gradients before the scaler sees them. An overflow on any rank then reaches all,
 * so they agree on every skip and every scale.
 */
public final class DataParallel implements AutoCloseable {
  private static final ThreadLocal<DataParallel> JOINED = new ThreadLocal<>();

  private final int rank;
  private final int size;
  private final ProcessGroupGloo group;
  // None keeps the one inside it alive, and rank 0's serves the ranks that are still connecting.
  private final List<Store> stores;

  private DataParallel(int rank, int size, ProcessGroupGloo group, List<Store> stores) {
    this.stores = stores;
    this.rank = rank;
    this.size = size;
    this.group = group;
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
      return new DataParallel(0, 1, null, List.of());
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
      ProcessGroupGloo group = new ProcessGroupGloo(store, rank, size, options).retainReference();
      stores.forEach(Store::retainReference);
      JOINED.set(new DataParallel(rank, size, group, stores));
      return JOINED.get();
    } catch (RuntimeException e) {
      throw failure(
          rank,
          "could not join the others at " + (file == null ? host + ":" + port : file),
          "Start all " + size + " ranks",
          e);
    }
  }

  /** The open group of more than one rank that this thread has joined. */
  static Optional<DataParallel> joined() {
    return Optional.ofNullable(JOINED.get()).filter(ranks -> !ranks.group.isNull());
  }

  /** From 0. */
  public int rank() {
    return rank;
  }

  /** How many ranks there are. */
  public int size() {
    return size;
  }

  /**
   * Sums each gradient over the ranks, then divides it by their number. The same parameters must
   * have a gradient on every rank.
   *
   * @throws IllegalStateException if a rank has died, or is silent for the timeout
   */
  public void averageGradients(TensorVector parameters) {
    if (size == 1) {
      return;
    }
    if (group.isNull()) {
      throw new IllegalStateException("This rank is closed. Close it after the last step.");
    }
    try (PointerScope scope = new PointerScope();
        NoGradGuard noGrad = new NoGradGuard()) {
      List<Tensor> gradients = Gradients.of(parameters);
      List<Work> sums = gradients.stream().map(g -> group.allreduce(new TensorVector(g))).toList();
      sums.forEach(Work::_wait);
      gradients.forEach(gradient -> gradient.div_(new Scalar(size)));
    } catch (RuntimeException e) {
      throw failure(rank, "lost another rank", "Restart all ranks from the last checkpoint", e);
    } finally {
      Reference.reachabilityFence(parameters);
    }
  }

  /** What each rank but the first has in this tensor's place. A scope is open. */
  Map<Integer, Tensor> ofTheOthers(Tensor own) {
    Map<Integer, Tensor> others = new TreeMap<>();
    if (size == 1) {
      return others;
    }
    // A sum of bytes, all but one of them zero, since that is the one exchange that we use.
    Tensor bytes = own.detach().cpu().flatten().contiguous().view(ScalarType.Byte);
    Tensor rows = torch.zeros(new long[] {size, bytes.numel()}, bytes.options());
    rows.select(0, rank).copy_(bytes);
    try {
      group.allreduce(new TensorVector(rows))._wait();
    } catch (RuntimeException e) {
      throw failure(rank, "lost another rank", "Restart all ranks from the last checkpoint", e);
    }
    for (int other = 1; other < size; other++) {
      Tensor flat = rows.select(0, other).view(own.scalar_type());
      others.put(other, flat.view_as(own));
    }
    return others;
  }

  @Override
  public void close() {
    if (equals(JOINED.get())) {
      JOINED.remove();
    }
    if (group != null) {
      group.close();
      stores.forEach(Store::close);
    }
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
