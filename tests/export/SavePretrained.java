import ampparity.training.Checkpoint;
import ampparity.training.CheckpointException;
import ampparity.training.ExportedModel;
import ampparity.training.NamedTensors;
import java.nio.file.Files;
import java.nio.file.Path;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;

/** Changes all trained weights of each folder's model, saves it in both ways, and loads it again. */
public class SavePretrained {
  public static void main(String[] folders) throws Exception {
    for (String name : folders) {
      Path folder = Path.of(name);
      try (ExportedModel model = ExportedModel.load(folder.resolve("exported.safetensors"));
          ExportedModel fresh = ExportedModel.load(folder.resolve("exported.safetensors"))) {
        model.savePretrained(folder.resolve("saved")); // which the next has to replace
        for (Tensor parameter : NamedTensors.parametersOf(model).values()) {
          if (parameter.requires_grad()) {
            parameter.detach().add_(torch.randn(parameter.shape()));
          }
        }
        model.savePretrained(folder.resolve("saved"));
        Checkpoint.saveWeights(folder.resolve("changed.safetensors"), model);
        String file = name.contains("lora") ? "adapter_model.safetensors" : "model.safetensors";
        try {
          Checkpoint.loadWeights(folder.resolve("saved").resolve(file), fresh);
          Checkpoint.saveWeights(folder.resolve("reloaded.safetensors"), fresh);
        } catch (CheckpointException refusal) {
          Files.writeString(folder.resolve("refusal.txt"), refusal.getMessage());
        }
      }
    }
  }
}
